"""Renders the anatomy as a scanner screen: a sector with speckle, annotations and an ECG trace."""

from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from demur_training.echo.simulator import anatomy
from demur_training.echo.simulator.anatomy import SIDE_PX, Valve

ROWS = 200
COLUMNS = 280
_TOP = 14
_LEFT = 60


def render_scan(
    view: str, valve: Valve | None, times_ms: NDArray[np.float64], period_ms: float, rng: Generator
) -> NDArray[np.uint8]:
    """Return one frame per entry of `times_ms`, as an array of shape (frames, ROWS, COLUMNS)."""
    y, x = np.indices((SIDE_PX, SIDE_PX)) / SIDE_PX
    depth = np.hypot(x - 0.5, y)
    angle_degrees = np.degrees(np.arctan2(x - 0.5, y))
    sector = (depth < 0.99) & (abs(angle_degrees) < rng.uniform(36, 44))
    gain = (sector * rng.uniform(0.8, 1.2) * (1.1 - rng.uniform(0, 0.35) * depth)).astype(np.float32)
    pose: NDArray[Any] = cv2.getRotationMatrix2D(
        (SIDE_PX / 2, SIDE_PX / 2), rng.uniform(-14, 14), rng.uniform(0.92, 1.15)
    )
    pose[:, 2] += rng.uniform(-6, 6, 2)
    motion_px = rng.uniform(-4, 4, 2)
    first_phase = rng.uniform()
    # Some of the speckle moves with the tissue; the rest is new in every frame.
    tissue_speckle = _generate_speckle(rng, 1, 0.26)[0]
    frame_speckle = _generate_speckle(rng, len(times_ms), rng.uniform(0.1, 0.2))

    phases = (first_phase + times_ms / period_ms) % 1
    frames = np.repeat(_draw_screen(view, period_ms, rng)[None], len(times_ms), axis=0)
    for index, (frame, phase) in enumerate(zip(frames, phases, strict=True)):
        frame_pose = pose.copy()
        frame_pose[:, 2] += motion_px * anatomy.compute_contraction(phase)
        tissue = cv2.GaussianBlur(anatomy.draw_view(view, phase, valve), (5, 3), 0) * tissue_speckle
        tissue = cv2.warpAffine(tissue, frame_pose, (SIDE_PX, SIDE_PX), borderMode=cv2.BORDER_REFLECT)
        frame[_TOP : _TOP + SIDE_PX, _LEFT : _LEFT + SIDE_PX] = ((tissue + 8) * frame_speckle[index] * gain).clip(
            0, 255
        )
        cv2.polylines(frame, [_compute_ecg_points(phases[0], times_ms[index] / period_ms)], False, 200)
    return frames


def _generate_speckle(rng: Generator, frames: int, contrast: float) -> NDArray[np.float32]:
    """Return multiplicative speckle whose grains are wider laterally than axially, like the beam."""
    coarse = 1 + contrast * rng.standard_normal((frames * SIDE_PX, SIDE_PX // 3), dtype=np.float32)
    return np.asarray(cv2.resize(coarse, (SIDE_PX, frames * SIDE_PX)), np.float32).reshape(frames, SIDE_PX, SIDE_PX)


def _draw_screen(view: str, period_ms: float, rng: Generator) -> NDArray[np.uint8]:
    screen = np.zeros((ROWS, COLUMNS), np.uint8)
    captions = {
        "SIMULATED": (3, 11),
        view: (3, 26),
        f"Gain {rng.integers(40, 70)}": (3, 41),
        f"{rng.integers(12, 19)} cm": (230, 11),
        f"HR {60_000 / period_ms:.0f}": (230, 192),
    }
    for caption, origin in captions.items():
        cv2.putText(screen, caption, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.35, 230)
    screen[30:110, 268:274] = np.linspace(255, 0, 80)[:, None]
    return screen


def _compute_ecg_points(first_phase: float, beats: float) -> NDArray[np.int32]:
    """Return the (x, y) points of the ECG trace after `beats` cardiac cycles."""
    offsets_px = np.arange(int(beats * 45) + 1)
    phase = (first_phase + offsets_px / 45) % 1
    height = 10 * np.exp(-(((phase - 0.04) / 0.025) ** 2)) + 3 * np.exp(-(((phase - 0.35) / 0.06) ** 2))
    return np.stack([10 + offsets_px, 194 - height], axis=1).astype(np.int32)
