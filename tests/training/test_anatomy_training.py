"""Tests `demur-train anatomy`: its data, its augmentation's targets, and the bundle that it writes."""

import cv2
import numpy as np
import pytest

from demur import Predictor
from demur.bundles.loading import load_bundle
from demur.errors import DataError
from demur_training.anatomy.augmentation import augment_sample
from demur_training.anatomy.data import read_anatomy_data, read_unlabelled_images
from demur_training.bundles.checkpoints import load_checkpoint
from tests.samples import encode_image, load_chest_pixels
from tests.servers import run_demur_train

pytestmark = pytest.mark.slow


def write_masked_images(directory, count=8):
    """Write `count` images with three-class masks and one with a binary mask. The table also lists a mask file."""
    mask = np.zeros((256, 256), np.uint8)
    cv2.ellipse(mask, (75, 125), (40, 85), 0, 0, 360, 2, -1)
    cv2.ellipse(mask, (181, 125), (40, 85), 0, 0, 360, 1, -1)
    binary = np.uint8(255) * (mask > 0)
    cv2.circle(mask, (140, 170), 40, 3, -1)
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True)
    for index, values in enumerate([mask] * count + [binary]):
        pixels = cv2.resize(load_chest_pixels()[index:], (256, 256), interpolation=cv2.INTER_AREA)
        (directory / f"images/{index}.png").write_bytes(encode_image(pixels))
        (directory / f"masks/{index}.png").write_bytes(encode_image(values))
    rows = [f"images/{index}.png" for index in range(count + 1)]
    (directory / "labels.csv").write_text("\n".join(["file", *rows, "masks/0.png"]))
    return directory


def test_every_fourth_image_with_a_heart_is_held_out_and_lungs_are_ordered_from_the_images_left(tmp_path):
    data = read_anatomy_data(write_masked_images(tmp_path))
    assert (len(data.test), [image.has_heart for image in data.train]) == (2, [True] * 6 + [False])
    for image in (data.train[0], data.train[-1]):
        assert image.masks[50, 37].tolist() == [255, 0, 0]
        assert image.masks[50, 90].tolist() == [0, 255, 0]


def test_mask_rows_of_the_table_are_neither_labelled_nor_unlabelled_images(tmp_path):
    write_masked_images(tmp_path)
    rows = [f"{name}/{index}.png" for name in ("masks", "images") for index in range(9)]
    (tmp_path / "labels.csv").write_text("\n".join(["file", *rows]))
    data = read_anatomy_data(tmp_path)
    unlabelled = read_unlabelled_images(tmp_path, seed=0)
    assert (len(data.train), len(data.test), len(unlabelled)) == (7, 2, 9)
    for pixels in [*unlabelled, *(image.pixels for image in data.train + data.test)]:
        assert len(np.unique(pixels)) > 100


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "cannot be read"),
        (encode_image(np.zeros((100, 256), np.uint8)), r"has the shape \(100, 256\)"),
        (encode_image(np.zeros((256, 256), np.uint8)), "does not have two separate lungs"),
    ],
    ids=["empty", "resized", "blank"],
)
def test_unusable_mask_is_named(tmp_path, content, cause):
    (write_masked_images(tmp_path) / "masks/1.png").write_bytes(content)
    with pytest.raises(DataError, match=rf"1\.png {cause}"):
        read_anatomy_data(tmp_path)


def test_cut_targets_agree_with_the_masks_touching_the_images_edge(tmp_path):
    source = read_anatomy_data(write_masked_images(tmp_path)).train[0]
    rng = np.random.default_rng(0)
    samples = [augment_sample(source, rng) for _ in range(200)]
    for wall_index, side, column in ((1, 0, 0), (4, 1, -1)):
        targets = np.array([sample.hidden[wall_index] for sample in samples])
        rows_at_edge = np.array([sample.masks[side, :, column].sum() for sample in samples])
        assert (targets == 1).sum() >= 3
        assert np.median(rows_at_edge[targets == 1]) > 30
        assert rows_at_edge[targets == 0].mean() < 1


def test_command_writes_a_bundle_with_a_new_anatomy_network_and_the_same_chest_model(tmp_path):
    data = write_masked_images(tmp_path / "data")
    arguments = ("anatomy", data, "--unlabelled", data, "--epochs", 1, "--out", tmp_path / "bundle", "--device", "cpu")
    run_demur_train(*arguments, "--credit", "Drawn masks")
    shipped = load_bundle("chest")
    bundle = load_bundle(tmp_path / "bundle")
    entry = bundle.card.auxiliary["anatomy"]
    assert (entry.figures["images"], entry.provenance.credits) == (2, ["Drawn masks"])
    assert (bundle.model, bundle.card.calibration) == (shipped.model, shipped.card.calibration)
    assert bundle.files["anatomy.onnx"] != shipped.files["anatomy.onnx"]
    with Predictor(tmp_path / "bundle", "cpu") as predictor:
        assert predictor.predict(encode_image(load_chest_pixels())).results[0].model.version == bundle.version

    load_checkpoint(tmp_path / "bundle").save(tmp_path / "checkpoint.pt")
    exported_files = load_checkpoint(tmp_path / "checkpoint.pt").get_bundle_files(bundle.model)
    assert exported_files["anatomy.onnx"] == bundle.files["anatomy.onnx"]
