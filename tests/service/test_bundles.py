"""Tests bundle validation: the card on construction, and the card against its network at start-up."""

import json
import shutil

import pytest

from demur import BundleError, DemurError, Predictor
from demur.bundles.loading import get_shipped_models_directory, load_bundle
from tests.samples import encode_image, load_chest_pixels


def copy_shipped_bundle(name, directory, *changes):
    """Copy a shipped bundle. Each of `changes` is a key path in the card followed by its new value."""
    card = json.loads(load_bundle(name).card.model_dump_json())
    for *path, key, value in changes:
        node = card
        for parent_key in path:
            node = node[parent_key]
        node[key] = value
    bundle = shutil.copytree(get_shipped_models_directory() / name, directory / "site-model")
    (bundle / "card.json").write_text(json.dumps(card))
    return bundle


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda bundle: (bundle / "model.onnx").write_bytes(b"cut"), "checksum"),
        (lambda bundle: (bundle / "model.onnx").unlink(), "model.onnx"),
        (lambda bundle: (bundle / "card.json").unlink(), "card.json"),
        (lambda bundle: (bundle / "card.json").write_text("{"), "not a model card"),
        (lambda bundle: (bundle / "card.json").write_text('{"format_version": 1}'), "not a model card"),
        (lambda bundle: (bundle / "card.json").write_text('{"format_version": 4}'), "Upgrade"),
    ],
)
def test_corrupt_or_newer_bundle_is_rejected_with_its_path(tmp_path, corrupt, cause):
    corrupt(copy_shipped_bundle("echo", tmp_path))
    with pytest.raises(BundleError, match=f"site-model.*{cause}"):
        Predictor(tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("chest", ("calibration", "findings", "edema", "weights", [1.0]), "edema has 1 weights"),
        ("chest", ("calibration", "findings", "edema", "negative_below", 0.99), "above positive_from"),
        ("chest", ("network", "findings", ["fracture"]), "findings must be labels"),
        ("chest", ("network", "screening", "guard", "weights", [1.0]), "features"),
        ("echo", ("network", "labels", ["normal", "normal", "severe"]), "must be unique"),
        ("echo", ("calibration", "calibrator", "bias", [0.0]), "does not match 3 grades"),
        ("echo", ("calibration", "min_confidence", 0.4), "min_confidence"),
        ("echo", ("network", "outputs", "logits", [5]), r"does not fit its card.*logits has the shape \(4,\)"),
        ("echo", ("network", "preparation", "size", 64), "does not fit its card"),
    ],
)
def test_inconsistent_card_is_rejected_with_the_violated_rule(tmp_path, name, change, cause):
    with pytest.raises(BundleError, match=f"site-model.*{cause}"):
        Predictor(copy_shipped_bundle(name, tmp_path, change))


def test_missing_network_output_is_reported(tmp_path):
    changes = ("network", "view_outputs", {"plax": "grades"}), ("network", "outputs", "grades", [4])
    with pytest.raises(BundleError, match=r"site-model.*grades"):
        Predictor(copy_shipped_bundle("echo", tmp_path, *changes))


def test_two_bundles_for_one_task_are_rejected(tmp_path):
    with pytest.raises(BundleError, match=r"more than one echo_study bundle: .*echo, .*site-model"):
        Predictor(["echo", copy_shipped_bundle("echo", tmp_path)])


def test_existing_path_takes_precedence_over_a_shipped_bundle_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_bundle("echo").directory == get_shipped_models_directory() / "echo"
    copy_shipped_bundle("echo", tmp_path, ("name", "mine")).rename("echo")
    assert load_bundle("echo").card.name == "mine"


def test_bundle_without_screening_heads_uses_the_shipped_heads_and_includes_them_in_its_version(tmp_path):
    bundle = copy_shipped_bundle(
        "chest", tmp_path, ("network", "screening", "shipped"), ("network", "preparation", "method", "demur-1")
    )
    with Predictor(bundle, "cpu") as predictor:
        upright, transposed = predictor.predict(
            encode_image(load_chest_pixels()), encode_image(load_chest_pixels().T)
        ).results
    assert (upright.findings["edema"].probability > 0, transposed.findings["edema"].reason) == (True, "outside_domain")
    assert upright.model.version != load_bundle(bundle).version
    with pytest.raises(DemurError, match="closed"):
        predictor.predict(encode_image(load_chest_pixels()))


def test_uncalibrated_bundle_always_abstains(tmp_path):
    with Predictor(copy_shipped_bundle("chest", tmp_path, ("calibration", None)), "cpu") as predictor:
        (result,) = predictor.predict(encode_image(load_chest_pixels())).results
    assert not result.calibrated
    assert {(verdict.reason, verdict.probability) for verdict in result.iter_verdicts()} == {("not_calibrated", None)}
