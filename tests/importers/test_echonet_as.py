"""Compares the EchoNet-AS importer with torchvision's network, using seeded weights."""

import cv2
import numpy as np
import pytest
import torch

from demur import Predictor
from demur.bundles.loading import load_bundle
from tests.importers.weights import make_echonet_network
from tests.samples import make_cine, make_zip
from tests.servers import run_demur_train

GRADES = ["none", "mild", "mild_to_moderate", "moderate", "moderate_to_severe", "severe"]


@pytest.fixture(scope="module")
def networks():
    return {"PLAX": make_echonet_network(1), "PSAX": make_echonet_network(2)}


@pytest.fixture(scope="module")
def bundle(networks, tmp_path_factory):
    directory = tmp_path_factory.mktemp("echonet")
    for view, network in networks.items():
        torch.save({f"m.{key}": weight for key, weight in network.state_dict().items()}, directory / f"{view}.pt")
    run_demur_train("import", "echonet-as", "--weights", directory, "--out", directory / "bundle")
    return directory / "bundle"


@pytest.fixture(scope="module")
def echo_predictor(bundle):
    with Predictor(bundle, device="cpu") as predictor:
        yield predictor


def make_tinted_clip(seed):
    """Return RGB frames above Demur's working size, whose sector is a rectangle of moving tissue."""
    coarse = np.random.default_rng(seed).uniform(40, 255, (36, 24, 30)).astype(np.float32)
    tissue = np.stack([cv2.resize(frame, (480, 400), interpolation=cv2.INTER_NEAREST) for frame in coarse])
    return (np.pad(tissue, ((0, 0), (100, 100), (240, 240)))[..., None] * [0.6, 0.8, 1]).astype(np.uint8)


@torch.no_grad()
def predict_with_torchvision(network, frames):
    squares = [
        cv2.resize(frame[:, 180:780, ::-1], (112, 112), interpolation=cv2.INTER_CUBIC) for frame in frames[:32:2]
    ]
    return network(torch.tensor(np.array(squares)).permute(3, 0, 1, 2)[None] / 255)[0].softmax(0).numpy()


def test_each_view_matches_its_torchvision_network_end_to_end(echo_predictor, networks):
    clips = {"PLAX": make_tinted_clip(1), "PSAX": make_tinted_clip(2)}
    exam = make_zip({f"exam/{view}/1.dcm": make_cine(frames) for view, frames in clips.items()})
    (study,) = echo_predictor.predict(exam, group="folder").results
    expected = [predict_with_torchvision(networks[view], frames) for view, frames in clips.items()]
    for clip, probabilities in zip(study.clips, expected, strict=True):
        assert list(clip.probabilities) == GRADES
        np.testing.assert_allclose(np.log(list(clip.probabilities.values())), np.log(probabilities), atol=0.001)
    assert study.probabilities == pytest.approx(dict(zip(GRADES, np.mean(expected, axis=0), strict=True)), abs=1e-4)
    assert not study.calibrated
    # Negative controls: the other view's network and swapped colour channels must not match.
    for mismatched in (
        predict_with_torchvision(networks["PSAX"], clips["PLAX"]),
        predict_with_torchvision(networks["PLAX"], clips["PLAX"][..., ::-1]),
    ):
        assert abs(np.log(mismatched / expected[0])).max() > 0.005


def test_clip_requires_a_specific_view(echo_predictor):
    clip = make_cine(make_tinted_clip(1)[:, ::3, ::3], BodyPartExamined="HEART")
    (study,) = echo_predictor.predict(clip, views="parasternal").results
    assert (study.reason, "views=plax" in study.detail) == ("view_unverified", True)
    assert echo_predictor.predict(clip, views="psax").results[0].clips[0].used


def test_calibration_uses_clips_of_both_views(bundle, tmp_path):
    rows = ["file,study_id,patient_id,view,label"]
    for index, (view, grade) in enumerate(zip(["PLAX", "PSAX"] * 2, ["none", "none", "mild", "Severe"], strict=True)):
        (tmp_path / f"{index}.dcm").write_bytes(make_cine(make_tinted_clip(index)[:, ::4, ::4]))
        rows.append(f"{index}.dcm,{index},{index},{view},{grade}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    run_demur_train("calibrate", bundle, tmp_path / "labels.csv", "--out", tmp_path / "site")
    card = load_bundle(tmp_path / "site").card
    assert (card.network.labels, card.provenance.licence) == (GRADES, "MIT")
    assert card.calibration.caveat or card.calibration.min_confidence == 1  # four studies are too few


def test_severe_from_matches_the_published_significant_grades(bundle):
    network = load_bundle(bundle).card.network
    assert network.labels[network.severe_from :] == GRADES[-4:]


def test_missing_or_mismatched_weight_file_is_reported(tmp_path):
    command = ("import", "echonet-as", "--weights", tmp_path, "--out", tmp_path / "out")
    assert "has no PLAX.pt" in run_demur_train(*command, succeeds=False)
    torch.save({"m.stem.0.weight": torch.zeros(64, 3, 3, 7, 7)}, tmp_path / "PLAX.pt")
    assert "m.stem.0.weight has the shape (64, 3, 3, 7, 7)" in run_demur_train(*command, succeeds=False)
    assert not (tmp_path / "out").exists()
