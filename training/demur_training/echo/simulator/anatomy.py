"""Draws a schematic heart in each view as an echogenicity map."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

SIDE_PX = 160
_BLOOD = 14
_MUSCLE = 90
_WALL = 150
_SYSTOLE_FRACTION = 0.4  # of the cardiac cycle
_SUBPIXEL_BITS = 4

CanvasPoint = tuple[float, float]  # x and y, as fractions of the canvas


@dataclass(frozen=True)
class Valve:
    """The aortic valve. Severity is near 0 when normal, 1 in early and 2 in significant stenosis."""

    severity: float

    @property
    def opening(self) -> float:
        return float(np.clip(0.88 - 0.35 * self.severity, 0.04, 1))

    @property
    def brightness(self) -> float:
        return float(np.clip(115 + 55 * self.severity, 80, 255))

    @property
    def thickness_px(self) -> float:
        return float(np.clip(1.5 + 1.3 * self.severity, 1, 5))


class _Canvas:
    def __init__(self) -> None:
        self.intensity = np.full((SIDE_PX, SIDE_PX), _MUSCLE, np.uint8)

    def draw_chamber(self, centre: CanvasPoint, radii: CanvasPoint, degrees: float = 0, wall: int = _WALL) -> None:
        for margin, intensity in ((0.022, wall), (0, _BLOOD)):
            axes = _to_fixed_point((radii[0] + margin, radii[1] + margin))
            cv2.ellipse(
                self.intensity,
                _to_fixed_point(centre),
                axes,
                degrees,
                0,
                360,
                intensity,
                -1,
                cv2.LINE_AA,
                _SUBPIXEL_BITS,
            )

    def draw_line(self, points: Sequence[CanvasPoint], intensity: float, thickness_px: float) -> None:
        path = np.array([_to_fixed_point(point) for point in points], np.int32)
        cv2.polylines(self.intensity, [path], False, intensity, round(thickness_px), cv2.LINE_AA, _SUBPIXEL_BITS)


def _to_fixed_point(point: CanvasPoint) -> tuple[int, int]:
    return round(point[0] * SIDE_PX * 2**_SUBPIXEL_BITS), round(point[1] * SIDE_PX * 2**_SUBPIXEL_BITS)


def compute_contraction(phase: float) -> float:
    """Return the ventricular contraction, from 0 to 1, at `phase` (a fraction of the cardiac cycle)."""
    rise = phase / _SYSTOLE_FRACTION if phase < _SYSTOLE_FRACTION else max(0, 1 - (phase - _SYSTOLE_FRACTION) / 0.5)
    return float(1 - np.cos(np.pi * rise)) / 2


def _compute_ejection(phase: float) -> float:
    return float(np.sin(np.pi * phase / _SYSTOLE_FRACTION) ** 0.5) if phase < _SYSTOLE_FRACTION else 0


def _compute_filling(phase: float) -> float:
    return (
        float(np.sin(np.pi * (phase - _SYSTOLE_FRACTION) / (1 - _SYSTOLE_FRACTION))) if phase > _SYSTOLE_FRACTION else 0
    )


def _draw_long_axis(canvas: _Canvas, phase: float, valve: Valve | None) -> None:
    contraction = compute_contraction(phase)
    canvas.draw_chamber((0.5, 0.27), (0.17, 0.05 - 0.015 * contraction), 10)
    canvas.draw_chamber((0.66, 0.73), (0.14, 0.07 + 0.015 * contraction), 5)
    canvas.draw_chamber((0.3, 0.57), (0.21 - 0.02 * contraction, 0.12 - 0.04 * contraction), -8)
    canvas.draw_line([(0.5, 0.5), (0.85, 0.5)], _WALL + 20, 0.23 * SIDE_PX)
    canvas.draw_line([(0.42, 0.51), (0.85, 0.5)], _BLOOD, 0.19 * SIDE_PX)
    canvas.draw_line([(0.5, 0.61), (0.38, 0.65 - 0.12 * _compute_filling(phase))], _WALL, 1)
    if valve:
        gap = 0.09 * valve.opening * _compute_ejection(phase)
        for side in (-1, 1):
            leaflet = [(0.54, 0.5 + side * 0.095), (0.58, 0.5 + side * (0.02 + 0.8 * gap)), (0.66, 0.5 + side * gap)]
            canvas.draw_line(leaflet, valve.brightness, valve.thickness_px)


def _draw_short_axis(canvas: _Canvas, phase: float, valve: Valve | None) -> None:
    contraction = compute_contraction(phase)
    canvas.draw_chamber((0.5, 0.29), (0.21, 0.06 - 0.02 * contraction))
    canvas.draw_chamber((0.26, 0.64), (0.08 + 0.015 * contraction, 0.12), 20)
    canvas.draw_chamber((0.54, 0.78), (0.16, 0.07 + 0.015 * contraction))
    canvas.draw_chamber((0.5, 0.53), (0.135, 0.135))
    if valve:
        gap = 0.125 * valve.opening * _compute_ejection(phase)
        for start_angle in np.radians([90, 210, 330]):
            spokes = ((start_angle, 0.135), (start_angle + np.pi / 3, gap), (start_angle + 2 * np.pi / 3, 0.135))
            cusp = [(0.5 + radius * np.cos(angle), 0.53 + radius * np.sin(angle)) for angle, radius in spokes]
            canvas.draw_line(cusp, valve.brightness, valve.thickness_px)


def _draw_apical(canvas: _Canvas, phase: float, columns: Sequence[float]) -> None:
    contraction = compute_contraction(phase)
    for x in columns:
        canvas.draw_chamber((x, 0.76 - 0.02 * contraction), (0.085, 0.09 + 0.02 * contraction))
        canvas.draw_chamber((x, 0.43 - 0.02 * contraction), (0.095 - 0.03 * contraction, 0.22 - 0.02 * contraction))
        for side in (-1, 1):
            tip = (x + side * 0.06 * _compute_filling(phase), 0.62 - 0.09 * _compute_filling(phase))
            canvas.draw_line([(x + side * 0.07, 0.63), tip], _WALL + 40, 1)


def _draw_subcostal(canvas: _Canvas, phase: float, _: Valve | None) -> None:
    contraction = compute_contraction(phase)
    for (x, y), length in (((0.56, 0.52), 0.16), ((0.62, 0.7), 0.18), ((0.3, 0.66), 0.08), ((0.36, 0.83), 0.07)):
        canvas.draw_chamber((x, y), (length, 0.065 - 0.02 * contraction), -25)


VIEWS: dict[str, Callable[[_Canvas, float, Valve | None], None]] = {
    "PLAX": _draw_long_axis,
    "PSAX": _draw_short_axis,
    "A4C": lambda canvas, phase, _: _draw_apical(canvas, phase, (0.39, 0.62)),
    "A2C": lambda canvas, phase, _: _draw_apical(canvas, phase, (0.5,)),
    "subcostal": _draw_subcostal,
}


def draw_view(view: str, phase: float, valve: Valve | None) -> NDArray[np.uint8]:
    """Return a (SIDE_PX, SIDE_PX) image of `view`. If `valve` is None, the valve is outside the imaging plane."""
    canvas = _Canvas()
    VIEWS[view](canvas, phase, valve)
    return canvas.intensity
