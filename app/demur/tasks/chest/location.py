"""The side and zone of a finding, from its maps and the thorax's geometry."""

import numpy as np
from numpy.typing import NDArray

from demur.schemas.results import Location, Side, Zone
from demur.tasks.chest.anatomy import SegmentationMask, Thorax
from demur.tasks.chest.heat_maps import LogOddsGrid

# Peaks are measured from their map's mean and compared by ratio, so no threshold depends on a network's amplitude.
_MIDLINE_MARGIN = 0.1  # of the thorax's width: a cell this close to the midline supports neither side
_MIN_PEAK_HEIGHT = 1e-3  # in log odds; a lower map is constant
_MIN_LATERAL_PEAK_RATIO = 0.75  # the higher lung's peak over the thorax's
_MAX_UNILATERAL_PEAK_RATIO = 0.55  # the lower lung's peak over the higher one's
_MAX_RAISED_BASE_PEAK_RATIO = 0.8  # likewise, where a raised base confirms the side
_MIN_BILATERAL_PEAK_RATIO = 0.3
_MIN_BILATERAL_LOG_ODDS = 1.4  # a probability of 0.8, for each half of the image alone
_MIN_ZONE_FRACTION = 0.8  # of the evidence above half the peak
_BASE_RAISING_FINDINGS = frozenset({"atelectasis", "pleural_effusion"})


def locate_finding(name: str, grid: LogOddsGrid, activation_grid: LogOddsGrid, thorax: Thorax | None) -> Location:
    """Return the side and zone of the finding `name`. Either is None where the evidence is split.

    `grid` is a calibrated mixture of class activation maps, whose other terms can move the peak. So one side is given
    only if the finding's own map, `activation_grid`, peaks there too.
    """
    if thorax is None or not _measure_peak(grid, grid.is_inside) > _MIN_PEAK_HEIGHT:
        return Location()
    slope, intercept = thorax.midline
    offsets = (grid.x - slope * grid.y - intercept) / np.ptp(thorax.outline[:, 0])  # positive on the patient's left
    halves = {Side.RIGHT: offsets < 0, Side.LEFT: offsets >= 0}
    # A heart on the patient's right is dextrocardia or a mirrored image, and the pixels cannot tell which.
    side = None
    if thorax.is_heart_on_left:
        is_lateral = grid.is_inside & (abs(offsets) > _MIDLINE_MARGIN)
        raised_base = thorax.raised_base if name in _BASE_RAISING_FINDINGS else None
        side = _select_side(grid, activation_grid, halves, is_lateral, raised_base)
    depths = (grid.y - thorax.top) / (thorax.bottom - thorax.top)
    regions = [grid.is_inside & half for half in halves.values()] if side is Side.BILATERAL else [grid.is_inside]
    zones = {_select_zone(grid, depths, region) for region in regions}
    if name == "pleural_effusion" and zones != {Zone.LOWER}:
        # The map marks the fluid's upper edge, so a higher zone would misplace an effusion that fills the base.
        return Location(side=side)
    return Location(side=side, zone=zones.pop() if len(zones) == 1 else None)


def _measure_peak(grid: LogOddsGrid, region: SegmentationMask) -> float:
    """Return the height of the maximum in `region` above the mean of `grid`, or 0 if it is below."""
    return float((grid.values[region] - grid.values.mean()).max(initial=0))


def _select_side(
    grid: LogOddsGrid,
    activation_grid: LogOddsGrid,
    halves: dict[Side, SegmentationMask],
    is_lateral: SegmentationMask,
    raised_base: Side | None,
) -> Side | None:
    """Compare the peaks of the two `halves` of the image, in the cells that are `is_lateral`.

    `raised_base` is independent evidence for its side, and rules out the other side alone.
    """
    peaks, activation_peaks = (
        {side: _measure_peak(source, half & is_lateral) for side, half in halves.items()}
        for source in (grid, activation_grid)
    )
    lower_side, higher_side = sorted(peaks, key=peaks.__getitem__)
    if peaks[higher_side] < _MIN_LATERAL_PEAK_RATIO * _measure_peak(grid, grid.is_inside):
        return None
    peak_ratio = peaks[lower_side] / peaks[higher_side]
    if peak_ratio >= _MIN_BILATERAL_PEAK_RATIO and all(
        grid.values[half].mean() >= _MIN_BILATERAL_LOG_ODDS for half in halves.values()
    ):
        return Side.BILATERAL
    if raised_base is lower_side or activation_peaks[higher_side] <= activation_peaks[lower_side]:
        return None
    max_ratio = _MAX_RAISED_BASE_PEAK_RATIO if raised_base else _MAX_UNILATERAL_PEAK_RATIO
    return higher_side if peak_ratio <= max_ratio else None


def _select_zone(grid: LogOddsGrid, depths: NDArray[np.float64], region: SegmentationMask) -> Zone | None:
    """`depths` run from 0 at the apices to 1 at the bases. Each zone is a third of that."""
    evidence = (grid.values[region] - grid.values.mean() - _measure_peak(grid, region) / 2).clip(0)
    totals = np.bincount((3 * depths[region]).astype(int).clip(0, 2), evidence)
    return list(Zone)[totals.argmax()] if totals.max() >= _MIN_ZONE_FRACTION * totals.sum() else None
