"""A chest finding's probability, its evidential uncertainty, and the decision that they allow."""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

from demur.schemas.model_card import DecisionRule, EvidenceLayer

RULED_OUT_BELOW = 0.10  # the cap on `negative_below` when it is fitted to a false-negative rate
Floats = NDArray[np.float64]


class GateOutcome(IntEnum):
    NEGATIVE = 0
    POSITIVE = 1
    LOW_CONFIDENCE = 2
    LOW_EVIDENCE = 3
    NOT_VALIDATED = 4
    OUTSIDE_DOMAIN = 5


def compute_sigmoid(log_odds: ArrayLike) -> Floats:
    """Return the logistic function of `log_odds`, without overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, np.negative(log_odds))))


def compute_log_odds(logits: ArrayLike, rule: DecisionRule, ratios: ArrayLike | None = None) -> Floats:
    """Return the calibrated log odds of `rule`: (..., labels) to (...).

    `rule.ratio_term` applies where the cardiothoracic ratio in `ratios`, of shape (...), is not NaN.
    """
    logits = np.asarray(logits, dtype=np.float64)
    log_odds = np.asarray(logits @ np.array(rule.weights) + rule.bias)
    term = rule.ratio_term
    if term is None or ratios is None:
        return log_odds
    with_ratio = logits @ np.array(term.weights) + term.ratio_weight * np.asarray(ratios, np.float64) + term.bias
    return np.where(np.isnan(ratios), log_odds, with_ratio)


def build_evidence_inputs(log_odds: ArrayLike, evidence: ArrayLike) -> Floats:
    """Return the input of an `EvidenceLayer`: (...) and (..., 2) to (..., 3)."""
    return np.concatenate([np.expand_dims(log_odds, -1), np.log1p(np.asarray(evidence, np.float64))], axis=-1)


def compute_uncertainty(
    log_odds: ArrayLike, evidence: ArrayLike, layer: EvidenceLayer | None, scale: float = 1
) -> Floats:
    """Eq. 4: return u = 2 / S, where S sums alpha = evidence + 1. `evidence` has the shape (..., 2)."""
    if layer:
        evidence = np.logaddexp(0, build_evidence_inputs(log_odds, evidence) @ np.array(layer.weights).T + layer.bias)
    return np.asarray(2 / (2 + scale * np.asarray(evidence, np.float64).sum(axis=-1)))


def apply_gate(probability: ArrayLike, uncertainty: ArrayLike, rule: DecisionRule, tau: float) -> NDArray[np.int_]:
    """Return `GateOutcome` values. Uncertainty above `tau` abstains; otherwise the thresholds of `rule` decide."""
    never_negative = rule.negative_below == 0
    never_positive = rule.positive_from == 1
    return np.select(
        [
            never_negative and never_positive,
            np.greater(uncertainty, tau),
            np.greater_equal(probability, rule.positive_from) & (not never_positive),
            np.less(probability, rule.negative_below),
            np.less(probability, RULED_OUT_BELOW) & never_negative,
        ],
        [
            GateOutcome.NOT_VALIDATED,
            GateOutcome.LOW_EVIDENCE,
            GateOutcome.POSITIVE,
            GateOutcome.NEGATIVE,
            GateOutcome.NOT_VALIDATED,
        ],
        GateOutcome.LOW_CONFIDENCE,
    )


def compute_energy(logits: ArrayLike) -> Floats:
    """Section 4.3.2 of AdURA-Net: return the energy score, the negative log-sum-exp of the findings' logits."""
    return np.asarray(-np.logaddexp.reduce(np.asarray(logits, dtype=np.float64), axis=-1))
