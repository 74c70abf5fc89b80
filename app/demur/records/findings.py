"""The findings that an outcome may name."""

from collections.abc import Iterable

from demur.schemas.results import ABSTAIN, TRIAGE, Decision
from demur.tasks.aggregation import AnyTask


def list_answered_findings(task: AnyTask) -> dict[str, list[str]]:
    """Return each finding that a result of `task` may hold, with its grades. A binary finding has none."""
    findings = {}
    for name, decisions in task.get_possible_decisions().items():
        is_binary = name == TRIAGE or Decision.POSITIVE in decisions
        findings[name] = [] if is_binary else [grade for grade in decisions if grade != ABSTAIN]
    return findings


def list_labelable_findings(tasks: Iterable[AnyTask]) -> dict[str, list[str]]:
    """Return each finding that an outcome may name, with its grades.

    These are the answered findings, and the networks' other outputs, which `calibrate --finding` can enable.
    """
    findings: dict[str, list[str]] = {}
    for task in tasks:
        answered = list_answered_findings(task)
        used_labels = {*answered, *(grade for grades in answered.values() for grade in grades)}
        findings |= answered
        findings |= {label: [] for label in task.card.network.labels if label not in used_labels}
    return findings
