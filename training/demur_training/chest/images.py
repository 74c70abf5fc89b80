"""Reads and validates a chest data set's images, which are streamed from disk."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from demur.imaging.limits import MIN_SIDE_PX
from demur.imaging.radiograph.preprocessing import Radiograph
from demur.imaging.reader import read_image
from demur.inputs.files import compute_fingerprint
from demur.schemas.preprocessing import RadiographMethod, RadiographPreprocessing
from demur_training.chest.tables import ChestSet
from demur_training.datasets.files import map_files
from demur_training.datasets.pixel_fingerprints import compute_perceptual_hash
from demur_training.datasets.splits import reject_split_overlap

_VALIDATION_SIZE_PX = 32


def read_radiograph(data: bytes, size: int, method: RadiographMethod = RadiographMethod.DEMUR_2) -> Radiograph:
    """Decode a file's content and preprocess it to `size`, with the service's code."""
    image = read_image(data, RadiographPreprocessing(size=size, method=method))
    assert isinstance(image, Radiograph)  # without a clip preprocessing, the reader rejects clips
    return image


def read_pixels(data: bytes, size: int, method: RadiographMethod = RadiographMethod.DEMUR_2) -> NDArray[np.uint8]:
    """Return the preprocessed (size, size) image, rounded to 8 bits."""
    return np.asarray(read_radiograph(data, size, method).pixels.round(), np.uint8)


def validate_dataset(data: ChestSet) -> ChestSet:
    """Decode every image, and return `data` with the columns `fingerprint` and `source_px`.

    DICOM tags supply an age or a view that the table lacks. An image that occurs in two splits is an error.
    """

    def read_properties(content: bytes) -> tuple[int, int, int, float | None, str]:
        image = read_radiograph(content, _VALIDATION_SIZE_PX)
        return (
            compute_fingerprint(content),
            min(image.shape),
            max(image.shape),
            image.header.age_years,
            image.header.view or "",
        )

    rows = data.rows
    properties = pd.DataFrame(
        map_files(list(rows["file"]), read_properties, "Checking images"),
        columns=["fingerprint", "source_px", "longer_px", "age", "view"],
    ).set_axis(rows.index)
    if small_count := int((properties["longer_px"] < MIN_SIDE_PX).sum()):
        print(
            f"{small_count} of the {len(rows)} images of {data.name} are under {MIN_SIDE_PX} px. They are used here, "
            "but the service would refuse them as too small.",
            file=sys.stderr,
        )
    rows = rows.assign(
        fingerprint=properties["fingerprint"],
        source_px=properties["source_px"],
        age=rows["age"].fillna(properties["age"].astype(float)),
        view=rows["view"].mask(rows["view"] == "", properties["view"]),
    )
    reject_split_overlap(rows, "fingerprint", "image")
    return replace(data, rows=rows)


def add_perceptual_hashes(rows: pd.DataFrame, size: int) -> pd.DataFrame:
    """Return `rows` with each file's `perceptual_hash`, for a network whose input has `size` pixels a side."""

    def hash_file(content: bytes) -> bytes:
        return compute_perceptual_hash(read_radiograph(content, size).pixels)

    return rows.assign(perceptual_hash=list(map_files(list(rows["file"]), hash_file, "Fingerprinting images")))


class RadiographDataset:
    """Yields each image as (1, size, size) with its index. Only the paths are held in memory."""

    def __init__(self, data: ChestSet, size: int) -> None:
        # A NumPy array: reference counting would make each loader process copy a list of strings.
        self.files = np.array([file.encode() for file in data.rows["file"]])
        self.size = size

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[NDArray[np.uint8], int]:
        content = Path(self.files[index].decode()).read_bytes()
        return read_pixels(content, self.size)[None], index
