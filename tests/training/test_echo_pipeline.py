"""The echo pipeline: training from a label table, export, calibration and /predict."""

import io
import json
import subprocess
from pathlib import Path

import pandas as pd
import pydicom
import pytest
import torch
from torchvision.models.video import r2plus1d_18

from demur import Predictor
from demur.bundles.loading import get_shipped_models_directory
from demur_training.bundles.checkpoints import load_checkpoint
from demur_training.echo.clips import read_clip
from demur_training.echo.model.network import EchoNet
from tests.samples import encode_video, make_simulated_clip
from tests.servers import BIN, run_demur_train, run_server

QUICK = ("--recipe", "small", "--batch-size", 4, "--device", "cpu")
FINE_TUNE = (*QUICK, "--init", get_shipped_models_directory() / "echo", "--epochs", 2)


def assert_matches_checkpoint(study, contents, work_directory):
    """Assert that the service's result for a study of `contents` has the probabilities of the PyTorch network."""
    assert sum(study["probabilities"].values()) == pytest.approx(1)
    checkpoint = load_checkpoint(work_directory)
    card_network = checkpoint.card.network
    network = checkpoint.restore_network(EchoNet(**card_network.architecture))
    pairs = [
        (result, content) for result, content in zip(study["clips"], contents, strict=True) if result["probabilities"]
    ]
    assert pairs
    for result, content in pairs:
        pixels = torch.tensor(read_clip(content, card_network.preparation).pixels).float()
        expected = network(pixels[None, None])["logits"][0, :3].softmax(dim=0)
        assert list(result["probabilities"].values()) == pytest.approx(expected.tolist(), abs=2e-3)


def test_a_model_trained_by_two_processes_on_simulated_clips_serves_them_and_no_others(studies, tmp_path):
    command = [BIN / "demur-train", "echo", studies, "--out", tmp_path / "echo", "--devices", 2, *QUICK]
    subprocess.run(list(map(str, [*command, "--epochs", 2, "--size", 64])), check=True, timeout=300)
    for name in ("01-vanilla", "02-pseudo-d"):
        metrics = pd.read_csv(tmp_path / "echo.work" / name / "metrics.csv")
        assert list(metrics["epoch"]) == [1, 2]
        assert metrics["validation_auc"].between(0, 1).all()
        assert metrics["loss/grade"].iloc[1] < metrics["loss/grade"].iloc[0]
    assert 'alt="Learning curves"' in (tmp_path / "echo/report.html").read_text()
    clips = [("file", path.read_bytes()) for path in (studies / "study0001").iterdir()]
    unmarked_video = encode_video(pydicom.dcmread(studies / "study0001/1.dcm").pixel_array, tmp_path / "clip.mp4")
    with run_server("--models", tmp_path / "echo") as client:
        (study,) = client.post("/predict?views=parasternal", files=clips).json()["results"]
        assert_matches_checkpoint(study, [content for _, content in clips], tmp_path / "echo.work")
        assert client.post("/predict", content=unmarked_video).json()["results"][0]["reason"] == "no_clinical_model"
    assert "is trained on" in run_demur_train("evaluate", tmp_path / "echo", studies, "--out", tmp_path, succeeds=False)


def test_a_model_trained_on_a_users_own_clips_grades_those_declared_parasternal(studies, tmp_path):
    manifest = pd.read_csv(studies / "manifest.csv").query("view in ('PLAX', 'PSAX')")
    for row, file in manifest["file"].items():
        clip = pydicom.dcmread(studies / file)
        encode_video(clip.pixel_array, tmp_path / f"{row}.mp4", rate=1000 / clip.FrameTime)
    manifest["file"] = [f"{row}.mp4" for row in manifest.index]
    unseen = manifest.query("label == 'significant'")["study_id"].iloc[-1]
    manifest.query(f"study_id != '{unseen}'").to_csv(tmp_path / "labels.csv", index=False)
    run_demur_train("echo", tmp_path, "--out", tmp_path / "own", "--licence", "CC-BY-4.0", *FINE_TUNE)
    assert "Its licence is CC-BY-4.0." in run_demur_train("pack", tmp_path / "own", "--out", tmp_path / "own.zip")

    clips = [
        ("file", (name, (tmp_path / name).read_bytes())) for name in manifest.query(f"study_id == '{unseen}'")["file"]
    ]
    with run_server("--models", tmp_path / "own") as client:
        (undeclared,) = client.post("/predict?group=folder", files=clips).json()["results"]
        (declared,) = client.post("/predict?group=folder&views=parasternal", files=clips).json()["results"]
    assert (undeclared["reason"], undeclared["probabilities"]) == ("view_unverified", None)
    # Six validation studies are too few for the calibrator, so check the uncalibrated grade.
    assert max(declared["worst_case"], key=declared["worst_case"].get) == "significant"


def test_real_dicom_cines_and_videos_pass_through_training_the_guard_and_the_service(real_data, tmp_path):
    """The real clips' grades are arbitrary.

    A guard fitted on ten real clips rejects all others, so the validation split has simulated clips of other patients.
    """
    files = sorted((real_data / "echo").glob("*.mp4"))
    files += [real_data / f"dicom/us_cine_{name}.dcm" for name in ("mono", "sonosite", "palette_colour")]
    grades = ["normal", "mild", "severe"]
    rows = [(path, index, index, grades[index % 3], "train") for index, path in enumerate(files)]
    for index in range(100, 112):
        cine = pydicom.dcmread(io.BytesIO(make_simulated_clip(severity=index % 3, seed=index)))
        path = tmp_path / f"{index}.mp4"
        encode_video(cine.pixel_array, path, rate=1000 / cine.FrameTime)  # without the tag that marks a simulated clip
        rows.append((path, index, index, grades[index % 3], "train" if index < 106 else "val"))
    pd.DataFrame(rows, columns=["file", "study_id", "patient_id", "label", "split"]).to_csv(tmp_path / "labels.csv")
    assert "1 colour_doppler" in run_demur_train(
        "echo", tmp_path, "--out", tmp_path / "own", *FINE_TUNE, "--epochs", 10
    )
    results = Predictor(tmp_path / "own").predict(*files[:-1], views="parasternal").results
    reasons = {Path(study.clips[0].file).name: study.clips[0].reason for study in results}
    assert reasons.pop("us_cine_mono.dcm") == "stress"  # its tags name a stage of a stress protocol
    assert set(reasons.values()) <= {None, "outside_domain"}
    assert sum(study.probabilities is not None for study in results) >= 6


def test_the_full_size_network_trains_from_torchvision_weights_and_is_exported_and_served(tmp_path):
    """Each round is one step at 64 px, so this checks the pipeline and not the accuracy."""
    rows = []
    for index in range(9):
        (tmp_path / f"{index}.dcm").write_bytes(make_simulated_clip(severity=index % 3, patient=str(index), seed=index))
        rows.append((f"{index}.dcm", 1, index, ["none", "mild", "severe"][index % 3], "val" if index > 2 else "train"))
    pd.DataFrame(rows, columns=["file", "study_id", "patient_id", "label", "split"]).to_csv(tmp_path / "labels.csv")
    torch.manual_seed(0)
    torch.save(initial_weights := r2plus1d_18().state_dict(), tmp_path / "start.pth")
    options = (
        "--init",
        tmp_path / "start.pth",
        "--epochs",
        1,
        "--learning-rate",
        3e-4,
        "--size",
        64,
        "--device",
        "cpu",
    )
    run_demur_train("echo", tmp_path, "--out", tmp_path / "full", *options)

    trained = torch.load(tmp_path / "full.work/checkpoint.pt")["weights"]
    change = (trained["body.stem.0.weight"] - initial_weights["stem.0.weight"]).abs().max().item()
    assert change == pytest.approx(3e-4, rel=0.01)  # Adam's first step has the size of the learning rate
    clip = make_simulated_clip(seed=20)
    with run_server("--models", tmp_path / "full") as client:
        (study,) = client.post("/predict?views=parasternal", content=clip).json()["results"]
    assert study["model"]["name"] == "pseudo-d-r2plus1d-18"
    assert_matches_checkpoint(study, [clip], tmp_path / "full.work")


def test_the_shipped_model_is_evaluated_and_calibrated_on_fresh_studies(studies, tmp_path):
    run_demur_train(
        "evaluate", get_shipped_models_directory() / "echo", studies, "--out", tmp_path / "report", "--subgroup", "view"
    )
    report = json.loads((tmp_path / "report/report.json").read_text())
    assert list(report["subgroups"]["view"]["clips"]) == ["plax", "psax"]
    overall = report["overall"]
    assert overall["coverage"]["value"] >= 0.7
    assert overall["balanced_accuracy_answered"]["value"] >= 0.85

    run_demur_train(
        "calibrate", get_shipped_models_directory() / "echo", studies, "--out", tmp_path / "site", "--error", 0.2
    )
    assert Predictor(tmp_path / "site").tasks[-1].card.calibration.error == 0.2
    assert "--cross-validate" in run_demur_train(
        "evaluate", tmp_path / "site", studies, "--out", tmp_path, succeeds=False
    )
