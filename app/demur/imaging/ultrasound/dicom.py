"""Reads an ultrasound DICOM file: its frames, their times, and the imaging mode and cardiac period in its tags."""

import io
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, encaps, uid

from demur.errors import translate_decoding_errors
from demur.imaging.codecs import make_frame_reader
from demur.imaging.dicom.dataset import get_frame_count, get_items, get_number, get_numbers, get_transfer_syntax
from demur.imaging.dicom.display import render_rgb_frame
from demur.imaging.ultrasound.cine import (
    PERIOD_RANGE_MS,
    SPAN_MS,
    Cine,
    TissueBox,
    downsample_frame,
)
from demur.imaging.ultrasound.video import read_video
from demur.schemas.results import ClipExclusionReason

_DEFAULT_FRAME_TIME_MS = 1000 / 30
# PS3.3 C.8.5.5.1.1, 2 and 15: a region's spatial format, data type and physical units.
_TWO_D = 1
_M_MODE = 2
_SPECTRAL = 3
_TISSUE = 1
_COLOUR_FLOW = 2
_CENTIMETRES = 3
_MIN_PANE_FRACTION = 0.25  # of the largest region's area. A smaller region is an inset
_ASPECT_TOLERANCE = 0.02


def detect_mode_from_tags(dataset: Dataset) -> ClipExclusionReason | None:
    """Return why the regions rule out a single B-mode view, or None. Colour tags are unreliable and are ignored."""
    formats = {
        get_number(region, "RegionSpatialFormat") for region in get_items(dataset, "SequenceOfUltrasoundRegions")
    }
    if _SPECTRAL in formats:
        return ClipExclusionReason.SPECTRAL_DOPPLER
    if _M_MODE in formats:
        return ClipExclusionReason.M_MODE
    boxes = [box for box, _ in _list_tissue_regions(dataset)]
    for box in boxes[1:]:
        overlap = _compute_area((*np.maximum(box, boxes[0])[:2], *np.minimum(box, boxes[0])[2:]))
        if _compute_area(box) >= _MIN_PANE_FRACTION * _compute_area(boxes[0]) and overlap < _compute_area(box) / 2:
            return ClipExclusionReason.SPLIT_SCREEN
    return None


def read_cine(dataset: Dataset) -> Cine:
    """Return the cine in `dataset`. Frames of still-image transfer syntaxes are decoded on demand."""
    # A resized file keeps its old regions, which then no longer fit.
    fitting_regions = [(box, region) for box, region in _list_tissue_regions(dataset) if max(box) <= 1]
    tissue, region = fitting_regions[0] if fitting_regions else (None, Dataset())
    aspect = _read_pixel_aspect(dataset, region)
    if get_transfer_syntax(dataset) in uid.MPEGTransferSyntaxes:
        with translate_decoding_errors("pixel data"):
            _, *fragments = encaps.generate_fragments(io.BytesIO(dataset.PixelData))
        cine = read_video(b"".join(fragments), aspect)
    else:
        read_frame = make_frame_reader(dataset)
        times_ms = _read_frame_times_ms(dataset)
        cine = Cine(
            times_ms[times_ms <= SPAN_MS],
            cache(lambda index: downsample_frame(render_rgb_frame(read_frame(index), dataset), aspect)),
            int(np.sum(times_ms <= SPAN_MS)),
            lambda indices: (render_rgb_frame(read_frame(index), dataset) for index in indices),
            aspect,
        )
    return replace(cine, period_ms=_read_period_ms(dataset), tissue=tissue)


@np.errstate(all="ignore")
def _read_frame_times_ms(dataset: Dataset) -> NDArray[np.float64]:
    """Return each frame's time from FrameTimeVector, FrameTime or the frame rate, else at 30 frames a second."""
    count = get_frame_count(dataset)
    intervals_ms = get_numbers(dataset, "FrameTimeVector")
    if len(intervals_ms) == count > 1 and min(intervals_ms[1:]) > 0:
        return np.cumsum([0, *intervals_ms[1:]], dtype=np.float64)
    rate = get_number(dataset, "CineRate") or get_number(dataset, "RecommendedDisplayFrameRate")
    candidates = (get_number(dataset, "FrameTime"), 1000 / rate if rate else 0, _DEFAULT_FRAME_TIME_MS)
    return np.arange(count, dtype=np.float64) * next(
        interval_ms for interval_ms in candidates if 0 < interval_ms < np.inf
    )


def _read_period_ms(dataset: Dataset) -> float | None:
    """Return the first plausible period from the R-wave times, HeartRate or NominalInterval, or None."""
    r_waves = get_numbers(dataset, "RWaveTimeVector")
    rate = get_number(dataset, "HeartRate")
    candidates = (
        float(np.median(np.diff(r_waves))) if len(r_waves) > 1 else 0,
        60_000 / rate if rate else 0,
        get_number(dataset, "NominalInterval"),
    )
    return next((period for period in candidates if PERIOD_RANGE_MS[0] <= period <= PERIOD_RANGE_MS[1]), None)


def _read_pixel_aspect(dataset: Dataset, region: Dataset) -> float:
    """Return a pixel's height over its width, from the first tag that declares non-square pixels, or 1."""
    ratios = [get_numbers(dataset, "PixelAspectRatio"), get_numbers(dataset, "PixelSpacing")]
    if all(get_number(region, f"PhysicalUnits{axis}Direction", _CENTIMETRES) == _CENTIMETRES for axis in "XY"):
        ratios.insert(1, [abs(get_number(region, f"PhysicalDelta{axis}")) for axis in "YX"])
    aspects = [ratio[0] / ratio[1] for ratio in ratios if len(ratio) == 2 and ratio[1] > 0]
    return next((aspect for aspect in aspects if 1 / 4 <= aspect <= 4 and abs(aspect - 1) > _ASPECT_TOLERANCE), 1)


def _list_tissue_regions(dataset: Dataset) -> list[tuple[TissueBox, Dataset]]:
    """Return the box and the item of each 2D tissue or colour flow region, largest first."""
    regions = []
    rows = get_number(dataset, "Rows")
    columns = get_number(dataset, "Columns")
    for region in get_items(dataset, "SequenceOfUltrasoundRegions"):
        left, top, right, bottom = (
            get_number(region, f"RegionLocation{edge}") for edge in ("MinX0", "MinY0", "MaxX1", "MaxY1")
        )
        is_2d = get_number(region, "RegionSpatialFormat") == _TWO_D
        if (
            is_2d
            and get_number(region, "RegionDataType") in (_TISSUE, _COLOUR_FLOW)
            and 0 <= left < right
            and 0 <= top < bottom
        ):
            regions.append(((left / columns, top / rows, right / columns, bottom / rows), region))
    return sorted(regions, key=lambda entry: -_compute_area(entry[0]))


def _compute_area(box: tuple[float, ...]) -> float:
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])
