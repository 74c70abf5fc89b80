"""`demur-train pack`, and bundles that are loaded from a zip."""

import shutil
import zipfile

import pytest

from demur import Predictor
from demur.bundles.loading import load_bundle
from demur.errors import BundleError
from demur_training.bundles.checkpoints import load_checkpoint
from tests.samples import make_simulated_clip, make_zip
from tests.servers import run_demur_train


@pytest.fixture(scope="module")
def packed_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("packing")
    shutil.copytree(load_bundle("echo").directory, directory / "bundle")
    (directory / "bundle/patients.csv").write_text("accession\nA17\n")
    run_demur_train("pack", directory / "bundle", "--out", directory / "model.zip")
    return directory / "model.zip"


def test_zip_holds_only_the_bundle_and_gives_the_same_prediction(packed_path, predictor):
    with zipfile.ZipFile(packed_path) as archive:
        assert set(archive.namelist()) == {path.name for path in load_bundle("echo").directory.iterdir()}
    clip = make_simulated_clip()
    with Predictor(["chest", packed_path], device="cpu") as packed_predictor:
        assert packed_predictor.predict(clip) == predictor.predict(clip)


def test_zip_is_a_checkpoint_source_and_packs_to_the_same_bytes(packed_path, tmp_path):
    assert load_checkpoint(packed_path).card == load_bundle("echo").card
    run_demur_train("pack", packed_path, "--out", tmp_path / "again.zip")
    assert (tmp_path / "again.zip").read_bytes() == packed_path.read_bytes()
    assert "--overwrite" in run_demur_train("pack", "chest", "--out", tmp_path / "again.zip", succeeds=False)
    assert "ends in .zip" in run_demur_train("pack", "chest", "--out", tmp_path / "model", succeeds=False)


def test_zip_of_a_directory_made_by_a_file_manager_loads(tmp_path):
    bundle = load_bundle("echo")
    members = {f"my model/{path.name}": path.read_bytes() for path in bundle.directory.iterdir()}
    (tmp_path / "model.zip").write_bytes(make_zip(members | {"__MACOSX/my model/._card.json": b"\0"}))
    assert load_bundle(tmp_path / "model.zip").version == bundle.version


def test_damaged_zip_is_rejected_with_the_cause(packed_path, tmp_path):
    data = packed_path.read_bytes()
    with zipfile.ZipFile(packed_path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    middle = len(data) // 2
    cases = [
        (data[:middle], "not a complete, readable zip"),
        (data[:middle] + bytes(100) + data[middle + 100 :], "not a complete, readable zip"),
        (make_zip(members | {"model.onnx": b"other"}), "model.onnx does not match its checksum"),
        (make_zip({name: members[name] for name in members if name != "model.onnx"}), "model.onnx is missing"),
        (make_zip({"image.dcm": b"1"}), "0 files named card.json"),
    ]
    for content, cause in cases:
        (tmp_path / "model.zip").write_bytes(content)
        with pytest.raises(BundleError, match=cause):
            load_bundle(tmp_path / "model.zip")
