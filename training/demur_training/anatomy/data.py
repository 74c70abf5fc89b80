"""Reads radiographs and their masks for the anatomy network."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.errors import DataError
from demur.imaging.radiograph.preprocessing import Radiograph
from demur.imaging.reader import read_image
from demur.tasks.chest.anatomy import INPUT_SIZE, SOURCE_PREPROCESSING, select_largest_component
from demur_training.datasets.files import map_files
from demur_training.datasets.splits import TRAIN
from demur_training.datasets.tables import LabelTable, find_table, read_table

# Lung-only and pseudo-labelled masks follow other conventions than the three-class ones, so they count less.
SECONDARY_MASK_WEIGHT = 0.5
_THREE_CLASS_WEIGHTS = (1, 1, 1.5)
_CLASS_VALUES = (2, 1, 3)  # in a mask file: the patient's right lung, the left lung and the heart
_MASK_DIRECTORY = "masks"
_HOLDOUT_INTERVAL = 4
_MAX_UNLABELLED_IMAGES = 3300


@dataclass(frozen=True)
class MaskedImage:
    """A preprocessed radiograph with masks in the order of `MASK_NAMES`."""

    pixels: NDArray[np.uint8]  # (256, 256)
    masks: NDArray[np.uint8]  # (size, size, 3), from 0 to 255; `size` is 128 for training and 256 for evaluation
    mask_weights: NDArray[np.float32]  # (3,): each mask's weight in the loss, 0 if it is unknown

    @property
    def has_heart(self) -> bool:
        return bool(self.mask_weights[2] > SECONDARY_MASK_WEIGHT)


@dataclass(frozen=True)
class AnatomyData:
    name: str
    train: list[MaskedImage]
    test: list[MaskedImage]  # every fourth image that has a heart mask, in the table's order


def read_anatomy_data(path: Path) -> AnatomyData:
    """Read the table at `path`. Without a `mask` column, the mask of `images/NAME` is `masks/NAME`."""
    table = _read_image_table(path)
    files = list(table.get_paths("file"))
    default_masks = (Path(file).parent.with_name(_MASK_DIRECTORY) / Path(file).name for file in files)
    mask_files = list(map(Path, table.get_paths("mask")) if "mask" in table else default_masks)
    train: list[MaskedImage] = []
    test: list[MaskedImage] = []
    heart_count = 0
    for radiograph, mask_file in zip(list(map_files(files, _read_radiograph, "Reading")), mask_files, strict=True):
        masks = _read_masks(mask_file, radiograph.shape)
        has_heart = bool(masks[..., 2].any())
        heart_count += has_heart
        weights = _THREE_CLASS_WEIGHTS if has_heart else (SECONDARY_MASK_WEIGHT, SECONDARY_MASK_WEIGHT, 0)
        is_held_out = has_heart and heart_count % _HOLDOUT_INTERVAL == 0
        cropped = _crop_masks(masks, radiograph, SOURCE_PREPROCESSING.size if is_held_out else INPUT_SIZE)
        (test if is_held_out else train).append(MaskedImage(_get_pixels(radiograph), cropped, np.array(weights, "f4")))
    if not test:
        raise DataError(f"{table.path} has {heart_count} images with a heart mask; {_HOLDOUT_INTERVAL} are needed.")
    return AnatomyData(table.path.resolve().parent.name, train, test)


def read_unlabelled_images(path: Path, seed: int) -> list[NDArray[np.uint8]]:
    """Return a sample of the images in the table at `path`, without its held-out splits and images under 256 px."""
    table = _read_image_table(path)
    files = table.get_paths("file")[table.get_optional_text("split").str.lower().isin(["", TRAIN])]
    sampled = list(files.sample(min(len(files), _MAX_UNLABELLED_IMAGES), random_state=seed))
    radiographs = map_files(sampled, _read_radiograph, "Reading")
    images = [_get_pixels(image) for image in radiographs if min(image.shape) >= SOURCE_PREPROCESSING.size]
    if not images:
        raise DataError(f"{table.path} has no training image of at least {SOURCE_PREPROCESSING.size} px.")
    return images


def _read_image_table(path: Path) -> LabelTable:
    """Read the table at `path` without its mask files, which a table made by listing the directory has as rows."""
    table = read_table(find_table(path, ["labels.csv"]), {"file"})
    return table.select_rows(table.get_paths("file").map(lambda file: Path(file).parent.name != _MASK_DIRECTORY))


def _read_radiograph(content: bytes) -> Radiograph:
    image = read_image(content, SOURCE_PREPROCESSING)
    assert isinstance(image, Radiograph)  # without a clip preprocessing, the reader rejects clips
    return image


def _get_pixels(radiograph: Radiograph) -> NDArray[np.uint8]:
    return np.asarray(radiograph.pixels.round(), np.uint8)


def _read_masks(path: Path, shape: tuple[int, int]) -> NDArray[np.bool_]:
    """Return (rows, columns, 3) masks from a file with the values 0 to 3, or from a binary one of both lungs."""
    try:
        with Image.open(path) as image:
            values = np.asarray(image if image.mode == "P" else image.convert("L"))
    except OSError as error:
        raise DataError(f"The mask {path} cannot be read: {error.strerror or 'it is not an image'}.") from error
    if values.shape != shape:
        raise DataError(f"The mask {path} has the shape {values.shape}, but its image has {shape}.")
    if 1 < values.max() <= max(_CLASS_VALUES):
        lungs: list[NDArray[Any]] = [values == value for value in _CLASS_VALUES[:2]]
        heart = values == _CLASS_VALUES[2]
    else:
        both_lungs = values > values.max() / 2
        largest, _ = select_largest_component(both_lungs)
        lungs = [largest, select_largest_component(both_lungs & ~largest)[0]]
        heart = np.zeros(shape, bool)
    if not all(lung.any() for lung in lungs):
        raise DataError(f"The mask {path} does not have two separate lungs.")
    return np.dstack([*sorted(lungs, key=lambda lung: np.nonzero(lung)[1].mean()), heart])


def _crop_masks(masks: NDArray[np.bool_], radiograph: Radiograph, size: int) -> NDArray[np.uint8]:
    """Crop `masks` as the preprocessing cropped `radiograph`, and resize them to `size`."""
    box = radiograph.preprocessed[SOURCE_PREPROCESSING].box
    left, top, right, bottom = (np.array(box) * (masks.shape[1::-1] * 2)).round().astype(int)
    cropped = masks[top:bottom, left:right].astype(np.uint8) * 255
    return np.asarray(cv2.resize(cropped, (size, size), interpolation=cv2.INTER_AREA), np.uint8)
