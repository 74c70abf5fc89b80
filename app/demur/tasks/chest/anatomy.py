"""Interprets the anatomy network's outputs: hidden lung parts, the cardiothoracic ratio and the thorax's regions."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from demur.inference.engine import Tensors
from demur.schemas.preprocessing import RadiographPreprocessing
from demur.schemas.results import Point, Side

ANATOMY = "anatomy"  # the network's name in a card's `auxiliary`
INPUT_SIZE = 128
SOURCE_PREPROCESSING = RadiographPreprocessing(size=256)  # the input is reduced from this
MASK_NAMES = ("lung_on_image_left", "lung_on_image_right", "heart")
_SIDES = ("right", "left")  # the patient's, from the image's left to its right
# The order of the `hidden` logits.
HIDDEN_PARTS = tuple(product(("cut off", "covered"), _SIDES, ("apex", "lateral wall", "base")))
OUTPUT_SHAPES = {"masks": (len(MASK_NAMES), INPUT_SIZE, INPUT_SIZE), "hidden": (len(HIDDEN_PARTS),)}

_MIN_SOURCE_SIZE = 224
_MIN_HIDDEN_LOGIT = -1.0
_MIN_UPPER_COVER_LOGIT = 1.5  # for a covered apex or lateral wall, which a sharp-edged mass resembles
_EDGE_COLUMNS = 2  # a lung within these leaves no room for the chest wall
_MIN_EDGE_LOGIT = -4.0  # for the lateral wall of a lung that reaches those columns
_MIN_EDGE_ROWS = 16  # a lung that reaches them in this many rows is cut off, whatever the logit
_MAX_UNIFORM_CURVATURE = 1  # the Laplacian's magnitude, in grey levels
_MIN_UNIFORM_PIXELS = 40
_MIN_LUNG_AREA = 0.025  # of the image
_MIN_HEART_AREA = 0.02
_MIN_COMMON_ROWS = 12  # rows that cross both lungs
_MIN_SECOND_COMPONENT = 0.3  # of the largest one's area
_MIN_HEART_OFFSET = 0.0  # of the thorax's width, from the midline towards the patient's left
_MIN_BASE_ELEVATION = 0.12  # of the lungs' height
_THORAX_MARGIN = 0.04  # of the image: the pleura and the posterior recesses lie outside the lungs' masks

_RATIO_RANGE = (0.25, 0.85)
_MIN_LUNG_BALANCE = 0.35  # the smaller lung's area over the larger one's
_THORAX_ASPECT_RANGE = (0.45, 1.35)  # height over width
_MAX_TILT_DEGREES = 12
_MIN_BORDER_CONTRAST = 12  # grey levels between the heart and the lung beside it
_UPPER_BORDER_ROWS = 8  # above the middle of the heart's outermost rows
_MIN_BORDER_LUNG_FRACTION = 0.3  # of the pixels beside the heart's outermost rows
_MIN_BORDER_LUNG_DEPTH = 0.6  # of the heart's height: how far down beside it the lung reaches
_MIN_BORDER_LOGIT_STEP = 1.75  # across 3 columns of the heart's edge; the network blurs an edge that it cannot see

Line = tuple[Point, Point]
Box = tuple[float, float, float, float]  # left, top, right and bottom, as fractions of the whole image
SegmentationMask = NDArray[np.bool_]


@dataclass(frozen=True)
class Thorax:
    """The geometry of the thorax, in fractions of the whole image."""

    outline: NDArray[np.float64]  # (points, 2): a convex polygon around the lungs, the pleura and the heart
    midline: tuple[float, float]  # slope and intercept of x over y
    top: float  # of the lungs
    bottom: float
    is_heart_on_left: bool  # whether it is seen on the patient's left, as in an image of the usual orientation
    raised_base: Side | None  # the lung whose base is much higher than the other's, in that orientation


@dataclass(frozen=True)
class Anatomy:
    """What the anatomy network found in one radiograph. Stored records keep `hidden_detail` and `ratio` only."""

    hidden_detail: str | None = None  # names the lung parts that are not in view
    ratio: float | None = None  # the cardiothoracic ratio, whatever the view
    ratio_lines: tuple[Line, Line] | None = None  # the widths of the heart and of the thorax
    thorax: Thorax | None = None  # None if the masks are implausible
    has_several_chests: bool = False


def select_source_preprocessing(candidates: list[RadiographPreprocessing]) -> RadiographPreprocessing:
    """Return the first of `candidates` that can replace `SOURCE_PREPROCESSING`, or else that one."""
    for candidate in candidates:
        if candidate.method is SOURCE_PREPROCESSING.method and candidate.size >= _MIN_SOURCE_SIZE:
            return candidate
    return SOURCE_PREPROCESSING


def make_network_input(pixels: NDArray[Any]) -> NDArray[Any]:
    """Reduce `pixels`, which were preprocessed like `SOURCE_PREPROCESSING`, to the network's input."""
    return cv2.resize(pixels, (INPUT_SIZE, INPUT_SIZE), interpolation=cv2.INTER_AREA)


def extract_anatomy(outputs: Tensors, pixels: NDArray[Any], box: Box, shape: tuple[int, int]) -> Anatomy:
    """Interpret the network's `outputs` for `pixels`, which cover `box` of an image with `shape` rows and columns."""
    masks, second_areas = zip(*(select_largest_component(logits > 0) for logits in outputs["masks"]), strict=True)
    if min(second_areas[:2]) >= _MIN_SECOND_COMPONENT:
        return Anatomy(has_several_chests=True)
    hidden = _list_hidden_parts(outputs["hidden"], masks) or _find_uniform_patches(pixels, masks[:2])
    thorax = _fit_thorax(masks, box)
    if thorax and any(cause == "cut off" and part == "lateral wall" for cause, _, part in hidden):
        thorax = replace(thorax, is_heart_on_left=False)  # the midline needs both walls
    hidden_detail = _describe_hidden_parts(hidden, names_side=thorax is not None and thorax.is_heart_on_left)
    if (
        thorax is None
        or _is_width_hidden(hidden, masks[2])
        or not _has_heart_borders(pixels, outputs["masks"][2], masks)
    ):
        return Anatomy(hidden_detail, thorax=thorax)
    lines = measure_widths(outputs["masks"], masks, box)
    ratio = compute_ratio(lines)
    if not _is_ratio_plausible(ratio, lines, masks, thorax, shape):
        return Anatomy(hidden_detail, thorax=thorax)
    return Anatomy(hidden_detail, ratio, lines, thorax)


def select_largest_component(mask: SegmentationMask) -> tuple[SegmentationMask, float]:
    """Return the largest connected component of `mask`, and the second largest one's area as a fraction of it."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    areas = statistics[1:, cv2.CC_STAT_AREA]
    if not len(areas):
        return mask, 0
    largest, second, *_ = [*sorted(areas.tolist(), reverse=True), 0]
    return labels == 1 + areas.argmax(), second / largest


def measure_widths(logits: NDArray[Any], masks: tuple[SegmentationMask, ...], box: Box) -> tuple[Line, Line]:
    """Return two horizontal lines: between the heart's outermost points, and across the lungs where they are widest.

    `masks` are the non-empty components of the three `logits`, and both lungs must share a row.
    """
    rows = np.flatnonzero(masks[0].any(1) & masks[1].any(1))
    left = _find_edges(logits[0], masks[0], rows)[0]
    right = _find_edges(logits[1], masks[1], rows)[1]
    widest = (right - left).argmax()
    heart_rows = np.flatnonzero(masks[2].any(1))
    heart_left, heart_right = _find_edges(logits[2], masks[2], heart_rows)
    heart_row = (heart_rows[heart_left.argmin()] + heart_rows[heart_right.argmax()]) / 2

    def make_line(start: float, end: float, row: float) -> Line:
        first, second = _scale_to_image(np.array([[start, row], [end, row]]), box).tolist()
        return (first[0], first[1]), (second[0], second[1])

    heart_line = make_line(heart_left.min(), heart_right.max(), heart_row)
    return heart_line, make_line(left[widest], right[widest], rows[widest])


def compute_ratio(lines: tuple[Line, Line]) -> float:
    """Return the cardiothoracic ratio. Both `lines` are horizontal, so the image's aspect ratio cancels."""
    heart_width, thorax_width = (end[0] - start[0] for start, end in lines)
    return heart_width / max(thorax_width, 1e-6)


def _list_hidden_parts(logits: NDArray[Any], masks: tuple[SegmentationMask, ...]) -> list[tuple[str, str, str]]:
    """Return the parts that `logits` detect, and the lateral wall of a lung that reaches the image's edge."""
    thresholds = {
        (cause, side, part): _MIN_UPPER_COVER_LOGIT if cause == "covered" and part != "base" else _MIN_HIDDEN_LOGIT
        for cause, side, part in HIDDEN_PARTS
    }
    for side, edge in zip(_SIDES, (masks[0][:, :_EDGE_COLUMNS], masks[1][:, -_EDGE_COLUMNS:]), strict=True):
        if row_count := np.count_nonzero(edge.any(1)):
            thresholds["cut off", side, "lateral wall"] = _MIN_EDGE_LOGIT if row_count < _MIN_EDGE_ROWS else -np.inf
    return [part for part, logit in zip(HIDDEN_PARTS, logits, strict=True) if logit >= thresholds[part]]


def _find_uniform_patches(pixels: NDArray[Any], lungs: tuple[SegmentationMask, ...]) -> list[tuple[str, str, str]]:
    """Return the lung parts under a patch without texture, such as a redaction. Opaque lung keeps ribs and noise."""
    curvature = np.abs(cv2.Laplacian(pixels.astype(np.float32), -1))
    is_uniform = cv2.dilate(curvature, np.ones((5, 5), np.uint8)) < _MAX_UNIFORM_CURVATURE
    parts = []
    for side, lung in zip(_SIDES, lungs, strict=True):
        if np.count_nonzero(lung & is_uniform) >= _MIN_UNIFORM_PIXELS:
            _, top, _, height = cv2.boundingRect(lung.view(np.uint8))
            depth = (np.nonzero(lung & is_uniform)[0].mean() - top) / height
            parts.append(("covered", side, ("apex", "middle zone", "base")[int(3 * depth)]))
    return parts


def _find_edges(
    logits: NDArray[Any], mask: SegmentationMask, rows: NDArray[np.intp]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the left and right edge of `mask` in each of `rows`, as the fractional columns where `logits` cross 0."""
    last_column = mask.shape[1] - 1

    def interpolate(columns: NDArray[np.intp], step: int) -> NDArray[Any]:
        inside = logits[rows, columns]
        outside = logits[rows, (columns + step).clip(0, last_column)]
        return np.asarray(columns + step * inside / (inside - np.where(outside > 0, -inside, outside)))

    return interpolate(mask[rows].argmax(1), -1), interpolate(last_column - mask[rows, ::-1].argmax(1), 1)


def _scale_to_image(points: NDArray[Any], box: Box) -> NDArray[np.float64]:
    """Convert (points, 2) columns and rows of the network's input to fractions of the whole image."""
    left, top, right, bottom = box
    return np.asarray((points + 0.5) / INPUT_SIZE * (right - left, bottom - top) + (left, top), np.float64)


def _fit_thorax(masks: tuple[SegmentationMask, ...], box: Box) -> Thorax | None:
    """Return the thorax's geometry, or None unless the masks have two lungs side by side and a heart."""
    first_lung, second_lung, heart = masks
    rows = np.flatnonzero(first_lung.any(1) & second_lung.any(1))
    if min(first_lung.mean(), second_lung.mean()) < _MIN_LUNG_AREA or heart.mean() < _MIN_HEART_AREA:
        return None
    left = first_lung[rows].argmax(1)
    right = INPUT_SIZE - 1 - second_lung[rows, ::-1].argmax(1)
    if len(rows) < _MIN_COMMON_ROWS or np.median(right - left) <= 0:
        return None
    # The lungs' tips are narrow and rarely level, so only the middle rows define the midline.
    middle = slice(len(rows) // 5, -(len(rows) // 5))
    centres = _scale_to_image(np.stack([(left + right) / 2, rows], axis=1)[middle], box)
    slope, intercept = np.polyfit(centres[:, 1], centres[:, 0], 1).tolist()

    lungs = (first_lung | second_lung).view(np.uint8)
    x, y, width, height = cv2.boundingRect(lungs)
    # Fluid shortens a lung's mask, so both sides extend to the level of the lower base.
    corners = [[x, y + height], [x + width - 1, y + height]]
    points = np.concatenate([cv2.findNonZero(lungs | heart).reshape(-1, 2), corners]).astype(np.int32)
    hull = cv2.convexHull(points).reshape(-1, 2)
    directions = hull - (x + width / 2, y + height / 2)
    margins = _THORAX_MARGIN * INPUT_SIZE * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    (thorax_left, top), (thorax_right, bottom) = _scale_to_image(np.array([[x, y], [x + width, y + height]]) - 0.5, box)

    ((heart_x, heart_y),) = _scale_to_image(np.argwhere(heart).mean(0, keepdims=True)[:, ::-1], box)
    heart_offset = (heart_x - slope * heart_y - intercept) / (thorax_right - thorax_left)
    outline = _scale_to_image(hull + margins, box)
    is_heart_on_left = bool(heart_offset >= _MIN_HEART_OFFSET)
    elevation = (_find_last_row(second_lung) - _find_last_row(first_lung)) / height
    raised_base = None if abs(elevation) < _MIN_BASE_ELEVATION else Side.RIGHT if elevation > 0 else Side.LEFT
    return Thorax(outline, (slope, intercept), float(top), float(bottom), is_heart_on_left, raised_base)


def _find_last_row(mask: SegmentationMask) -> int:
    return int(np.flatnonzero(mask.any(1))[-1])


def _is_width_hidden(hidden: list[tuple[str, str, str]], heart: SegmentationMask) -> bool:
    """Return whether a `hidden` part can change the ratio. An apex cannot, nor a base cut off below the heart."""
    is_heart_cut = heart[-_EDGE_COLUMNS:].any()
    return any(part != "apex" and (is_heart_cut or (cause, part) != ("cut off", "base")) for cause, _, part in hidden)


def _has_heart_borders(pixels: NDArray[Any], heart_logits: NDArray[Any], masks: tuple[SegmentationMask, ...]) -> bool:
    """Return whether both of the heart's borders are visible. An effusion or opaque lung hides one."""
    return all(
        _has_left_border(*(plane[:, ::step] for plane in (pixels, heart_logits, masks[2], lung)))
        for step, lung in zip((1, -1), masks[:2], strict=True)
    )


def _has_left_border(
    pixels: NDArray[Any], heart_logits: NDArray[Any], heart: SegmentationMask, lung: SegmentationMask
) -> bool:
    """Return whether the heart's edge on the image's left is sharp, and has darker `lung` beside it.

    Contrast alone is not enough: under an effusion, the mask's edge follows the fluid's or the chest wall's.
    """
    rows = np.flatnonzero(heart.any(1))
    edges = heart[rows].argmax(1)

    def sample_rows(plane: NDArray[Any], offsets: list[int]) -> NDArray[Any]:
        """Return each row's mean at `offsets` columns from the edge, positive into the heart."""
        return np.asarray(plane[rows[:, None], (edges[:, None] + offsets).clip(0, INPUT_SIZE - 1)].mean(1))

    is_outermost = edges <= edges.min() + 2
    # The diaphragm, a fat pad or the stomach's gas can lie beside a normal apex, so contrast just above it suffices.
    heights = np.median(rows[is_outermost]) - rows
    is_upper = (heights >= 0) & (heights <= _UPPER_BORDER_ROWS)
    contrasts = sample_rows(pixels, [1, 2, 3, 4]) - sample_rows(pixels, [-2, -3, -4, -5])
    logit_steps = sample_rows(heart_logits, [1]) - sample_rows(heart_logits, [-2])
    return bool(
        max(np.median(contrasts[is_outermost]), np.median(contrasts[is_upper])) >= _MIN_BORDER_CONTRAST
        and _find_last_row(lung) - rows[0] >= _MIN_BORDER_LUNG_DEPTH * len(rows)
        and np.median(logit_steps[is_outermost]) >= _MIN_BORDER_LOGIT_STEP
        and sample_rows(lung, [-2, -3, -4, -5])[is_outermost].mean() >= _MIN_BORDER_LUNG_FRACTION
    )


def _is_ratio_plausible(
    ratio: float, lines: tuple[Line, Line], masks: tuple[SegmentationMask, ...], thorax: Thorax, shape: tuple[int, int]
) -> bool:
    """Check the ratio's range, the lungs' balance, and the thorax's shape and tilt in the image's true aspect ratio."""
    row_count, column_count = shape
    (start_x, _), (end_x, _) = lines[1]
    aspect = (thorax.bottom - thorax.top) * row_count / ((end_x - start_x) * column_count)
    tilt_degrees = np.degrees(np.arctan(thorax.midline[0] * column_count / row_count))
    smaller_area, larger_area = sorted(np.count_nonzero(mask) for mask in masks[:2])
    return bool(
        _RATIO_RANGE[0] <= ratio <= _RATIO_RANGE[1]
        and smaller_area >= _MIN_LUNG_BALANCE * larger_area
        and _THORAX_ASPECT_RANGE[0] <= aspect <= _THORAX_ASPECT_RANGE[1]
        and abs(tilt_degrees) <= _MAX_TILT_DEGREES
    )


def _describe_hidden_parts(hidden: list[tuple[str, str, str]], names_side: bool) -> str | None:
    """Return a sentence that names the `hidden` parts, by the patient's side if `names_side`, else by the image's."""
    parts_by_lung: dict[tuple[str, str], list[str]] = {}
    for cause, side, part in hidden:
        parts_by_lung.setdefault((cause, side), []).append(part)
    clauses = []
    for (cause, side), parts in parts_by_lung.items():
        lung = f"the {side} lung" if names_side else f"the lung on the image's {'left' if side == 'right' else 'right'}"
        names = " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))
        clauses.append(f"the {names} of {lung} {'are' if len(parts) > 1 else 'is'} {cause}")
    return f"The lungs are not fully in view: {'; '.join(clauses)}." if clauses else None
