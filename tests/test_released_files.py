"""Bundles and checkpoints of every release open with the same numbers. Each release's own code is the oracle."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from demur import Predictor
from demur.bundles.loading import load_bundle
from demur.schemas.model_card import FORMAT_VERSION
from demur_training.bundles.checkpoints import load_checkpoint
from demur_training.chest.task import ChestTrainingTask
from tests.programs import extract_commit
from tests.samples import encode_image, load_chest_pixels, make_dicom, make_simulated_clip
from tests.servers import run_demur_train

pytestmark = pytest.mark.slow

# This runs on a release's code, so it uses that release's names.
ORACLE_SCRIPT = """
import sys
from pathlib import Path

import demur
import numpy as np
from demur_training import checkpoints

assert Path(demur.__file__).is_relative_to(Path.cwd()), demur.__file__
Path("prediction.json").write_text(demur.Predictor("models", "cpu").predict("inputs").model_dump_json())
for name in ("chest", "echo"):
    getattr(checkpoints, sys.argv[1])(Path("models", name)).save(Path(f"{name}.pt"))

import openvino

network = openvino.Core().compile_model("models/chest/model.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
shape = [1, *(axis.get_length() for axis in list(network.input().partial_shape)[1:])]
pixels = np.random.default_rng(0).integers(256, size=shape).astype(np.float32)
np.savez("chest_probe.npz", pixels=pixels, logits=network(pixels)["logits"])
"""


@dataclass(frozen=True)
class Release:
    commit: str
    format_version: int
    checkpoint_loader: str  # a function of that release's `demur_training.checkpoints`


RELEASES = {
    "0.1.0": Release("0467a33", format_version=1, checkpoint_loader="load_trained"),
    "0.2.0": Release("d521416", format_version=2, checkpoint_loader="load_checkpoint"),
}


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    return RELEASES[request.param]


@pytest.fixture(scope="module")
def release_directory(release, tmp_path_factory):
    """The release's code and bundles from git, with the files that `ORACLE_SCRIPT` writes."""
    directory = extract_commit(release.commit, tmp_path_factory.mktemp("release"), "app", "training", "models")

    inputs = [
        make_dicom(load_chest_pixels()),
        encode_image(load_chest_pixels()[20:]),
        make_simulated_clip("PLAX", 1, seed=1),
        make_simulated_clip("PSAX", 1.2, seed=2),
    ]
    (directory / "inputs").mkdir()
    for index, data in enumerate(inputs):
        (directory / f"inputs/{index}").write_bytes(data)

    environment = os.environ | {"PYTHONPATH": os.pathsep.join(["app", "training"])}
    command = [sys.executable, "-c", ORACLE_SCRIPT, release.checkpoint_loader]
    subprocess.run(command, cwd=directory, env=environment, check=True)
    return directory


@pytest.fixture(scope="module")
def released_prediction(release_directory):
    return json.loads((release_directory / "prediction.json").read_text())


def assert_contains(actual, expected, path="$"):
    """Assert that every field of the JSON value `expected` has the same value in `actual`, which may have more."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_contains(actual[name], value, f"{path}.{name}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=1e-6), path
    else:
        assert actual == expected, path


def test_released_bundles_give_the_released_prediction(release_directory, released_prediction, monkeypatch):
    assert [result["kind"] for result in released_prediction["results"]] == ["chest_xray", "chest_xray", "echo_study"]
    monkeypatch.chdir(release_directory)
    with Predictor("models", "cpu") as predictor:
        actual = predictor.predict("inputs").model_dump(mode="json")
    # A released chest bundle runs with the shipped anatomy network, which the served version covers too.
    for result, released in zip(actual["results"][:2], released_prediction["results"], strict=False):
        assert load_bundle("models/chest").version == released["model"]["version"] != result["model"]["version"]
        result["model"]["version"] = released["model"]["version"]
    assert_contains(actual, released_prediction)


@pytest.mark.parametrize("name", ["chest", "echo"])
def test_released_checkpoint_keeps_its_card_weights_and_fingerprints(release, release_directory, name):
    stored = torch.load(release_directory / f"{name}.pt")
    checkpoint = load_checkpoint(release_directory / f"{name}.pt")

    assert stored["card"]["format_version"] == release.format_version
    assert checkpoint.card == load_bundle(release_directory / "models" / name).card
    card = json.loads(checkpoint.card.model_dump_json())
    if release.format_version == 1:
        assert card["calibration"]["figures"] == stored["card"]["figures"]
        assert card["provenance"]["recipe"] == stored["card"]["recipe"]
    else:
        assert_contains(card, stored["card"] | {"format_version": FORMAT_VERSION})
    torch.testing.assert_close(checkpoint.weights, stored["weights"], rtol=0, atol=0)
    assert checkpoint.fingerprints.trained.tolist() == stored["fitted"]["trained"].tolist()
    assert checkpoint.fingerprints.calibrated.tolist() == stored["fitted"]["calibrated"].tolist()


def test_released_chest_checkpoint_restores_a_network_with_the_released_logits(release_directory):
    checkpoint = load_checkpoint(release_directory / "chest.pt")
    network = checkpoint.restore_network(ChestTrainingTask().build_network(checkpoint.card)).eval()
    with np.load(release_directory / "chest_probe.npz") as probe, torch.no_grad():
        logits = network(torch.from_numpy(probe["pixels"]))["logits"]
        np.testing.assert_allclose(logits, probe["logits"], atol=1e-3)  # PyTorch against OpenVINO, both in f32


def test_released_echo_checkpoint_exports_with_the_released_probabilities(
    release_directory, released_prediction, tmp_path
):
    run_demur_train("export", release_directory / "echo.pt", "--out", tmp_path)
    assert json.loads((tmp_path / "card.json").read_text())["format_version"] == FORMAT_VERSION
    with Predictor(tmp_path, "cpu") as predictor:
        (study,) = predictor.predict(release_directory / "inputs").results
    assert_contains(study.probabilities, released_prediction["results"][-1]["probabilities"])
