"""Compares the imported view classifier, with seeded weights, with torchvision's network."""

import cv2
import numpy as np
import pandas as pd
import pydicom
import pytest
import torch
from torchvision.models import convnext_tiny
from torchvision.transforms.functional import normalize

from demur import Predictor
from demur.bundles.loading import load_bundle
from demur_training.echo.initial_model import load_initial_model
from demur_training.echo.recipes import ECHO_RECIPES
from tests.importers.weights import VIEW_CLASSES, make_view_weights
from tests.samples import encode_video, make_cine, make_cine_frames
from tests.servers import run_demur_train
from tests.service.test_echo_views import write_echo_bundle


@pytest.fixture(scope="module")
def weights():
    return make_view_weights()


@pytest.fixture(scope="module")
def weights_path(weights, tmp_path_factory):
    path = tmp_path_factory.mktemp("view-weights") / "views.pt"
    torch.save(weights, path)
    return path


def test_probability_matches_torchvision_from_the_files_bytes(weights, weights_path, tmp_path):
    plain = write_echo_bundle(tmp_path / "plain", has_classifier=False)
    output = run_demur_train("import", "views", plain, "--view-weights", weights_path, "--out", tmp_path / "sorting")
    assert "MIT" in output
    assert "not that of the published file" in output
    assert load_bundle(tmp_path / "sorting").version != load_bundle(plain).version

    grey = np.stack([cv2.resize(frame, (400, 300)) for frame in make_cine_frames(frames=70)])
    frames = (grey[..., None] * [0.4, 0.7, 1]).astype(np.uint8)
    frames[:, 30:70, 80:120] = 255  # static, so that the sector's mask would remove it
    network = convnext_tiny(num_classes=9).eval()
    network.load_state_dict(weights["model"])

    @torch.no_grad()
    def predict_plax(rgb):
        crops = [cv2.resize(rgb[i, 30:270, 80:320], (224, 224), interpolation=cv2.INTER_CUBIC) for i in (0, 19, 39, 59)]
        batch = torch.tensor(np.array(crops)).permute(0, 3, 1, 2) / 255
        logits = network(normalize(batch, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
        return logits.softmax(1)[:, :2].sum(1).mean().item()

    with Predictor(tmp_path / "sorting", "cpu") as predictor:
        (clip,) = predictor.predict(make_cine(frames), views="psax").results[0].clips
    assert (clip.reason, clip.view) == ("other_view", "plax")
    assert clip.view_probability == pytest.approx(predict_plax(frames), abs=1e-4)
    assert clip.view_probability != pytest.approx(predict_plax(frames[..., ::-1]), abs=1e-3)


def test_model_trained_without_view_labels_carries_the_classifier(studies, weights_path, tmp_path):
    manifest = pd.read_csv(studies / "manifest.csv").query("view in ('PLAX', 'PSAX')").drop_duplicates("study_id")
    for row, file in manifest["file"].items():
        clip = pydicom.dcmread(studies / file)
        encode_video(clip.pixel_array, tmp_path / f"{row}.mp4", rate=1000 / clip.FrameTime)
    manifest["file"] = [f"{row}.mp4" for row in manifest.index]
    manifest.drop(columns="view").to_csv(tmp_path / "labels.csv", index=False)
    options = ("--recipe", "small", "--init", "echo", "--method", "vanilla", "--epochs", 1, "--device", "cpu")
    run_demur_train("echo", tmp_path, "--out", tmp_path / "own", *options, "--view-weights", weights_path)

    with Predictor(tmp_path / "own", "cpu") as predictor:
        results = predictor.predict(*(tmp_path / file for file in manifest["file"][:3])).results
    assert {study.clips[0].view for study in results} == {"plax"}
    assert any(study.clips[0].used for study in results)
    inherited = load_initial_model(tmp_path / "own.work", ECHO_RECIPES["small"]).view_classifier
    assert inherited.files == load_bundle(tmp_path / "own").auxiliary_files


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"weights": {}}, "no state dict under the key 'model'"),
        ({"model": {}, "classes": VIEW_CLASSES[::-1]}, "its classes are not PSLA_EM"),
        ({"model": {}, "classes": VIEW_CLASSES}, "it has no features.0.0.weight"),
    ],
)
def test_invalid_weight_file_is_reported_and_writes_no_bundle(content, cause, tmp_path):
    torch.save(content, tmp_path / "views.pt")
    options = ("--weights", tmp_path, "--view-weights", tmp_path / "views.pt", "--out", tmp_path / "out")
    assert cause in run_demur_train("import", "echonet-as", *options, succeeds=False)
    assert not (tmp_path / "out").exists()


def test_chest_bundle_cannot_carry_the_classifier(weights_path, tmp_path):
    options = ("--view-weights", weights_path, "--out", tmp_path / "out")
    assert "not an echo bundle" in run_demur_train("import", "views", "chest", *options, succeeds=False)
    onnx_options = ("--weights", weights_path, "--labels", "edema")
    assert "echo-clip" in run_demur_train("import", "onnx", *onnx_options, *options, succeeds=False)
