"""Measures an anatomy network on held-out masks, with the service's engine and post-processing."""

from contextlib import closing

import cv2
import numpy as np
from numpy.typing import NDArray

from demur.inference.engine import Device
from demur.inference.factory import open_engine
from demur.tasks.chest.anatomy import INPUT_SIZE, extract_anatomy, make_network_input
from demur.tasks.chest.scores import FULL_IMAGE
from demur_training.anatomy.data import MaskedImage


def evaluate_network(model: bytes, images: list[MaskedImage]) -> dict[str, float]:
    """Return the mean Dice scores at the masks' own size and, if any ratio is given, its mean absolute error."""
    dice_scores = []
    ratio_errors = []
    with closing(open_engine(model, (INPUT_SIZE, INPUT_SIZE), Device.CPU)) as engine:
        for image in images:
            pixels = make_network_input(image.pixels)
            outputs = engine.run(pixels)
            expected = image.masks > 127
            actual = cv2.resize(outputs["masks"].transpose(1, 2, 0), expected.shape[:2]) > 0
            dice_scores.append(2 * (actual & expected).sum((0, 1)) / (actual.sum((0, 1)) + expected.sum((0, 1))))
            if ratio := extract_anatomy(outputs, pixels, FULL_IMAGE, (INPUT_SIZE, INPUT_SIZE)).ratio:
                ratio_errors.append(abs(ratio - _compute_reference_ratio(expected)))
    dice = np.mean(dice_scores, axis=0)
    metrics = {"lung_dice": dice[:2].mean(), "heart_dice": dice[2], "ratio_given": len(ratio_errors) / len(images)}
    if ratio_errors:
        metrics["ratio_error"] = np.mean(ratio_errors)
    return {"images": len(images)} | {name: round(float(value), 4) for name, value in metrics.items()}


def _compute_reference_ratio(masks: NDArray[np.bool_]) -> float:
    """Return the heart's extent over the widest row of the lungs, in whole pixels."""

    def measure_extent(columns: NDArray[np.bool_]) -> int:
        return int(np.ptp(np.flatnonzero(columns))) + 1

    lung_rows = masks[..., :2].any(2)
    return measure_extent(masks[..., 2].any(0)) / max(measure_extent(row) for row in lung_rows if row.any())
