"""The check that a faster precision must pass. The service uses only a precision whose record holds."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from demur.inference.engine import Device
from demur.schemas.model_card import Precision, PrecisionParity

ABSTAINED = -1
NOT_SCORED = -2
MIN_DECISIONS = 3_000
MAX_FILES = 2 * MIN_DECISIONS
DEVICES = {Precision.BF16: Device.CPU, Precision.BF16_AFTER_STEM: Device.CPU, Precision.TF32: Device.CUDA}
_MIN_UNCHANGED_FRACTION = 0.99
_CONFIDENCE = 0.95
_MAX_AUC_CHANGE = 0.002


@dataclass(frozen=True)
class EngineDecisions:
    """The decisions of one engine on one data set."""

    decisions: NDArray[np.int_]  # each decision's class, ABSTAINED or UNJUDGED
    auc: float  # NaN where the data have one class


def count_required_files(decisions_per_file: float, scored_count: int, available_count: int) -> int:
    """Return how many more files to run for twice `MIN_DECISIONS`, or 0 if all files cannot reach it once."""
    if decisions_per_file * (scored_count + available_count) < MIN_DECISIONS:
        return 0
    return max(0, math.ceil(2 * MIN_DECISIONS / decisions_per_file) - scored_count)


def list_candidate_precisions(device: Device, reference: list[EngineDecisions]) -> list[tuple[Device, Precision]]:
    """Return the precisions of the CPU and `device`, fastest first, or none if the data cannot validate one."""
    if np.sum(_concatenate_decisions(reference) != NOT_SCORED) < MIN_DECISIONS or np.isnan(reference[0].auc):
        return []
    return [
        (precision_device, precision)
        for precision, precision_device in DEVICES.items()
        if precision_device in (Device.CPU, device)
    ]


def compare_precision(
    precision: Precision, reference: list[EngineDecisions], candidate: list[EngineDecisions], engine: str, graph: str
) -> PrecisionParity:
    """Compare `candidate` with the f32 `reference`. The AUC change is measured on the first data set."""
    before = _concatenate_decisions(reference)
    after = _concatenate_decisions(candidate)
    count = int(np.sum((before != NOT_SCORED) | (after != NOT_SCORED)))
    changed = before != after
    reversals = int(np.sum(changed & (before >= 0) & (after >= 0)))
    auc_change = float(np.nan_to_num(candidate[0].auc - reference[0].auc, nan=-1))
    is_change_rare = stats.binom.cdf(changed.sum(), count, 1 - _MIN_UNCHANGED_FRACTION) <= 1 - _CONFIDENCE
    return PrecisionParity(
        precision=precision,
        decisions=count,
        unchanged=float(1 - changed.sum() / count),
        reversed=reversals,
        auc_change=auc_change,
        holds=bool(count >= MIN_DECISIONS and is_change_rare and not reversals and abs(auc_change) <= _MAX_AUC_CHANGE),
        engine=engine,
        graph=graph,
    )


def _concatenate_decisions(datasets: list[EngineDecisions]) -> NDArray[np.int_]:
    return np.concatenate([decisions.decisions.ravel() for decisions in datasets])
