"""Pseudo-D's Figure 2: the confidence of correct and incorrect predictions in each subgroup."""

from typing import Any

import numpy as np
import pandas as pd

from demur.tasks.gate import Floats
from demur_training.evaluation import layout
from demur_training.evaluation.metrics import Mask, compute_auc, compute_fraction, round_metrics

_MAX_GROUPS = 10
_BLANK = "(blank)"
_OTHERS = "(others)"


def build_subgroup_report(
    column: str, unit: str, values: pd.Series[str], confidence: Floats, is_correct: Mask
) -> tuple[dict[str, Any], list[str]]:
    """Return the metrics of each subgroup and their HTML sections. `unit` is "clips" or "studies"."""
    groups = _build_group_masks(values)
    metrics = {name: _compute_metrics(confidence[rows], is_correct[rows], unit) for name, rows in groups.items()}
    plots, panels = layout.create_subplots(len(groups))
    for axes, (name, rows) in zip(panels, groups.items(), strict=True):
        layout.draw_confidence(axes, name, confidence[rows], is_correct[rows])
    explanation = "Separation is the chance that a right grade is more confident than a wrong one."
    heading = f"{unit.capitalize()} by {column}"
    return metrics, [
        layout.render_metrics_table(heading, explanation, metrics),
        layout.render_plot(f"{heading}: confidence", plots),
    ]


def _build_group_masks(values: pd.Series[str]) -> dict[str, Mask]:
    """Return a mask per case-folded value. Values outside the `_MAX_GROUPS` most frequent are pooled."""
    names = values.str.casefold().replace("", _BLANK)
    names = names.where(names.isin(names.value_counts().index[:_MAX_GROUPS]), _OTHERS)
    return {name: np.asarray(names == name) for name in sorted(set(names))}


def _compute_metrics(confidence: Floats, is_correct: Mask, unit: str) -> dict[str, Any]:
    metrics = {
        "accuracy": compute_fraction(is_correct),
        "confidence": compute_fraction(confidence),
        "confidence_when_right": compute_fraction(confidence[is_correct]),
        "confidence_when_wrong": compute_fraction(confidence[~is_correct]),
        "separation": compute_auc(confidence, is_correct),
    }
    return {unit: len(is_correct), **round_metrics(metrics)}
