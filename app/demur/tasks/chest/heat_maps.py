"""Heat maps and previews, in the coordinates of the whole image."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from demur.imaging.preview import encode_preview
from demur.imaging.radiograph.preprocessing import PreprocessedRadiograph
from demur.schemas.model_card import DecisionRule
from demur.schemas.results import HeatMap
from demur.tasks import gate
from demur.tasks.chest.anatomy import Box
from demur.tasks.chest.scores import FULL_IMAGE, RadiographScores

_GRID_SIZE = 32  # cells on each side of the crop: enough to follow the thorax's outline
_OUTSIDE_LOG_ODDS = -10  # the value of a cell outside the thorax, far below `HeatMap.scale`
_MAX_GRID_SCALE = 4  # a side of the whole image's grid has at most this many times the cells of the crop's


@dataclass(frozen=True)
class LogOddsGrid:
    """The log odds of one rule over the crop that the chest network saw. All arrays have the same shape."""

    values: NDArray[np.float64]
    x: NDArray[np.float64]  # the cells' centres, as fractions of the whole image
    y: NDArray[np.float64]
    is_inside: NDArray[np.bool_]  # the thorax, or every cell if its geometry is unknown


def compute_log_odds_grid(scores: RadiographScores, rule: DecisionRule, ratio: float | None = None) -> LogOddsGrid:
    """Return the log odds of `rule` for each cell. Their mean over the crop is the log odds of the verdict."""
    weights = rule.ratio_term.weights if rule.ratio_term and ratio is not None else rule.weights
    weighted_maps = cv2.resize(np.tensordot(weights, scores.outputs["maps"], 1), (_GRID_SIZE, _GRID_SIZE))
    values = weighted_maps - weighted_maps.mean() + gate.compute_log_odds(scores.outputs["logits"], rule, ratio)
    left, top, right, bottom = scores.box
    centres = (np.arange(_GRID_SIZE) + 0.5) / _GRID_SIZE
    x, y = np.meshgrid(left + centres * (right - left), top + centres * (bottom - top))
    inside = np.zeros(values.shape, np.uint8)
    if thorax := scores.anatomy.thorax:
        outline = (thorax.outline - (left, top)) / (right - left, bottom - top) * _GRID_SIZE - 0.5
        cv2.fillPoly(inside, [outline.round().astype(np.int32)], (1,))
    return LogOddsGrid(values, x, y, inside > 0 if inside.any() else inside == 0)


def compute_heat_map(scores: RadiographScores, rule: DecisionRule, ratio: float | None = None) -> HeatMap:
    """Return the log odds of `rule` over the whole image, confined to the thorax."""
    grid = compute_log_odds_grid(scores, rule, ratio)
    confined = np.where(grid.is_inside, grid.values, _OUTSIDE_LOG_ODDS)
    image_values = _resample_to_image(confined, scores.box, _OUTSIDE_LOG_ODDS)
    return HeatMap(values=image_values.round(2).tolist(), peak=_locate_peak(grid))


def render_preview(prepared: PreprocessedRadiograph) -> str:
    """Return the network's input as a PNG data URL, with the cropped borders in black."""
    return encode_preview(_resample_to_image(prepared.pixels.round().astype(np.uint8), prepared.box, 0))


def _locate_peak(grid: LogOddsGrid) -> tuple[float, float]:
    """Return x and y of the maximum within the thorax. Blurring moves it off the centres of the network's cells."""
    smoothed = np.where(grid.is_inside, cv2.blur(grid.values, (3, 3), borderType=cv2.BORDER_REPLICATE), -np.inf)
    index = smoothed.argmax()
    return float(grid.x.flat[index]), float(grid.y.flat[index])


def _resample_to_image(crop: NDArray[Any], box: Box, fill_value: float) -> NDArray[Any]:
    """Resample `crop`, which covers `box`, to a grid over the whole image with cells of about the same size."""
    if box == FULL_IMAGE:
        return crop
    left, top, right, bottom = box
    row_count, column_count = crop.shape
    x = _get_cell_centres(left, right, column_count)
    y = _get_cell_centres(top, bottom, row_count)
    map_x, map_y = np.meshgrid((x * column_count - 0.5).astype(np.float32), (y * row_count - 0.5).astype(np.float32))
    resampled = cv2.remap(crop, map_x, map_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    is_inside_crop = np.outer(abs(y - 0.5) <= 0.5, abs(x - 0.5) <= 0.5)
    return np.where(is_inside_crop, resampled, fill_value).astype(crop.dtype)


def _get_cell_centres(start: float, end: float, crop_cell_count: int) -> NDArray[np.float64]:
    """Return the centres of the whole image's cells on one axis, as fractions of the crop from `start` to `end`."""
    extent = end - start
    cell_count = round(crop_cell_count / max(extent, 1 / _MAX_GRID_SCALE))
    return ((np.arange(cell_count, dtype=np.float64) + 0.5) / cell_count - start) / extent
