"""Serialises each task's network outputs for the records store, and lists a card's findings and targets.

The JSON is part of the store's schema, so its keys are spelled out here and do not follow the classes.
"""

from typing import Any, Literal, NamedTuple

import numpy as np

from demur.schemas.model_card import Card, ChestCard
from demur.schemas.results import ECHO_FINDING, TRIAGE, ClipResult
from demur.schemas.screening import ScreeningResult
from demur.tasks.chest.anatomy import Anatomy
from demur.tasks.chest.scores import RadiographScores

Measure = Literal["sensitivity", "false_negative_rate", "ppv", "error"]


class ErrorRateTarget(NamedTuple):
    measure: Measure
    max_rate: float


class CardFindings(NamedTuple):
    grades: dict[str, list[str]]  # for each finding that a result reports; empty for a binary one
    rule_in_only: list[str]


def dump_item(item: RadiographScores | ClipResult) -> dict[str, Any]:
    """Return the part of `item` that a calibration needs, as JSON data: no heat map, preview or file name."""
    if isinstance(item, ClipResult):
        return item.model_dump(mode="json", include={"used", "reason", "view", "probabilities"}, exclude_none=True)
    # The conversion through str gives the shortest decimal that round-trips a float32.
    outputs = {
        name: item.outputs[name].astype(np.float32).astype(str).astype(float).tolist()
        for name in ("logits", "evidence")
        if name in item.outputs
    }
    seen = item.screening
    return {
        "outputs": outputs,
        "objection": seen.rejection_reason,
        "child": bool(seen.is_child),
        "ap": bool(seen.is_ap),
        "ratio": item.anatomy.ratio,
        "hidden": item.anatomy.hidden_detail,
    }


def load_item(card: Card, file: str, stored: dict[str, Any]) -> RadiographScores | ClipResult:
    """Return the item that `dump_item` serialised as `stored`."""
    if not isinstance(card, ChestCard):
        return ClipResult(file=file, **stored)
    outputs = {name: np.array(values, np.float32) for name, values in stored["outputs"].items()}
    screening = ScreeningResult(stored["objection"], stored["child"], stored["ap"])
    anatomy = Anatomy(stored.get("hidden"), stored.get("ratio"))  # records of release 0.2.0 have neither key
    return RadiographScores(outputs, screening, anatomy=anatomy)


def list_card_findings(card: Card) -> CardFindings:
    """Return the findings of a stored card, whose network need not be loaded."""
    if not isinstance(card, ChestCard):
        return CardFindings({ECHO_FINDING: list(card.network.labels)}, [])
    answered = list(card.calibration.findings) if card.calibration else []
    rule_in_only = list(card.calibration.flags) if card.calibration else []
    return CardFindings({name: [] for name in (*card.network.findings, *answered, *rule_in_only, TRIAGE)}, rule_in_only)


def get_error_rate_targets(card: Card) -> dict[str, ErrorRateTarget]:
    """Return for each finding the error rate that the calibration was fitted not to exceed."""
    if isinstance(card, ChestCard):
        rules = card.calibration.rules if card.calibration else {}
        target_rates = {name: rule.missed for name, rule in rules.items() if rule.negative_below}
        return {
            name: ErrorRateTarget("false_negative_rate", rate)
            for name, rate in target_rates.items()
            if rate is not None
        }
    return {ECHO_FINDING: ErrorRateTarget("error", card.calibration.error)} if card.calibration else {}
