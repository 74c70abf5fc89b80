"""Loads the clips and stills of an echo dataset with the service's preprocessing."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from rich.console import Console

from demur.errors import Code, DataError, InputError
from demur.imaging.dicom.header import ImageHeader
from demur.imaging.formats import FileFormat, require_format
from demur.imaging.radiograph.preprocessing import Radiograph
from demur.imaging.raster import read_raster_image, to_grey
from demur.imaging.reader import read_image
from demur.imaging.ultrasound.clip import Clip, ExcludedClip, preprocess_still
from demur.inputs.files import compute_fingerprint
from demur.schemas.preprocessing import ClipMethod, ClipPreprocessing, Preprocessing
from demur_training.datasets.files import map_files
from demur_training.datasets.splits import reject_split_overlap
from demur_training.echo.tables import EchoSet

# Decoding a cine costs more than a small network's step, so clips are cached in memory up to this size.
_MAX_CACHE_BYTES = 2_000_000_000


def read_clip(data: bytes, shape: ClipPreprocessing, *auxiliary: Preprocessing) -> Clip | ExcludedClip:
    """Decode and preprocess a clip or still. Raises InputError for a still that `shape` does not support.

    `auxiliary` is the view classifier's preprocessing, if there is one. It does not apply to a still.
    """
    if require_format(data) is FileFormat.RASTER:
        if not shape.by_frame:
            raise InputError(Code.NO_MODEL, "The file is a still image, which only the recipes for stills take.")
        if shape.method is not ClipMethod.CYCLE:
            raise InputError(Code.NO_MODEL, "The file is a still image, but an imported model takes only clips.")
        return preprocess_still(to_grey(read_raster_image(data)), shape.size)
    image = read_image(data, shape, *auxiliary)
    assert not isinstance(image, Radiograph)  # the reader rejects radiographs when it has no radiograph size
    return image


def validate_dataset(data: EchoSet, shape: ClipPreprocessing) -> EchoSet:
    """Drop the clips that the service would not use, and add `fingerprint`, `simulated`, `header` and `pixels`."""
    kept: list[tuple[int, int, bool, ImageHeader, NDArray[np.uint8] | None]] = []
    excluded_counts = Counter[str]()
    cached_bytes = 0
    decoded = map_files(
        list(data.rows["file"]), lambda file: (compute_fingerprint(file), read_clip(file, shape)), "Checking clips"
    )
    for row, (file_fingerprint, clip) in enumerate(decoded):
        if isinstance(clip, ExcludedClip):
            excluded_counts[clip.reason] += 1
        else:
            cached_bytes += clip.pixels.nbytes
            pixels = clip.pixels if cached_bytes <= _MAX_CACHE_BYTES else None
            kept.append(
                (data.rows.index[row], file_fingerprint, clip.header.simulated, replace(clip.header, tags=()), pixels)
            )
    counts = ", ".join(f"{count} {reason}" for reason, count in excluded_counts.items())
    if not kept:
        raise DataError(f"No clip of {data.name} can be used: {counts}.")
    if excluded_counts:
        Console(stderr=True).print(f"Left out: {counts}.")
    clip_columns = pd.DataFrame(kept, columns=["row", "fingerprint", "simulated", "header", "pixels"]).set_index("row")
    rows = data.rows.join(clip_columns, how="inner")
    reject_split_overlap(rows, "fingerprint", "clip")
    return replace(data, rows=rows)


class ClipDataset:
    """A dataset of (network input, row index) over validated clips. A model for stills gets the first frame."""

    def __init__(self, data: EchoSet, shape: ClipPreprocessing) -> None:
        self.files = list(data.rows["file"])
        self.cached_pixels = list(data.rows["pixels"])
        self.shape = shape

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> tuple[NDArray[np.uint8], int]:
        frames = self.load_frames(row)
        return frames[:1] if self.shape.by_frame else frames[None], row

    def load_frames(self, row: int) -> NDArray[np.uint8]:
        if self.cached_pixels[row] is not None:
            return np.asarray(self.cached_pixels[row])
        clip = read_clip(Path(self.files[row]).read_bytes(), self.shape)
        assert isinstance(clip, Clip)  # validation dropped the unused clips
        return clip.pixels


class ClipPairDataset:
    """A dataset of clip pairs: each clip, and the next graded clip of its study (itself if there is none)."""

    def __init__(self, data: EchoSet, shape: ClipPreprocessing) -> None:
        self.clips = ClipDataset(data, shape)
        self.partners = np.arange(len(data))
        graded = np.flatnonzero(data.graded)
        for indices in data.select_rows(data.graded).rows.groupby("study").indices.values():
            self.partners[graded[indices]] = np.roll(graded[indices], -1)
        self.paired = self.partners != np.arange(len(data))

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, row: int) -> tuple[NDArray[np.uint8], int]:
        return np.concatenate([self.clips[row][0], self.clips[self.partners[row]][0]]), row
