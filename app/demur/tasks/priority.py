"""A result's priority, and the setting that lists the urgent findings."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from demur.errors import DemurError
from demur.schemas.results import ABSTAIN, ECHO_FINDING, FlatVerdict, Priority, Result
from demur.tasks.base import Task

DEFAULT_URGENT_FINDINGS = frozenset({"pneumothorax", ECHO_FINDING})
_VARIABLE = "DEMUR_URGENT_FINDINGS"
_NO_FINDINGS = "none"


def compute_priority(result: Result, urgent_findings: Collection[str]) -> Priority:
    return compute_verdicts_priority(result.iter_verdicts(), urgent_findings)


def compute_verdicts_priority(verdicts: Iterable[FlatVerdict], urgent_findings: Collection[str]) -> Priority:
    """Return `urgent` if a positive is in `urgent_findings`, `high` for any other positive, and otherwise `routine`."""
    positives = [verdict for verdict in verdicts if verdict.rules_in]
    if any(_is_urgent(verdict, urgent_findings) for verdict in positives):
        return Priority.URGENT
    return Priority.HIGH if positives else Priority.ROUTINE


def _is_urgent(positive: FlatVerdict, urgent_findings: Collection[str]) -> bool:
    """For a graded finding, `name` matches the worst grade, and `name:grade` that grade and every worse one."""
    name = _normalize_name(positive.finding)
    if not positive.grades:
        return name in urgent_findings
    grades = list(positive.grades)
    reached_grades = grades[: grades.index(positive.decision) + 1]
    if reached_grades == grades and name in urgent_findings:
        return True
    return any(f"{name}:{_normalize_name(grade)}" in urgent_findings for grade in reached_grades)


def resolve_urgent_findings(names: str | Sequence[str] | None, tasks: Iterable[Task[Any, Any]]) -> frozenset[str]:
    """Return the normalised `names`, which default to DEMUR_URGENT_FINDINGS and then to the default findings.

    A string is split at commas. Raises `DemurError` for a name that none of `tasks` can answer, because a misspelt
    one would silently never be urgent. The default findings are always accepted, so one setting fits any models.
    """
    if names is None:
        names = os.environ.get(_VARIABLE, "").strip() or sorted(DEFAULT_URGENT_FINDINGS)
    if isinstance(names, str):
        names = names.split(",")
    normalized = frozenset(filter(None, map(_normalize_name, names)))
    if normalized == {_NO_FINDINGS}:
        return frozenset()
    valid_names = DEFAULT_URGENT_FINDINGS.union(*map(_list_valid_names, tasks))
    if unknown := sorted(normalized - valid_names):
        raise DemurError(
            f"The setting urgent_findings ({_VARIABLE}) names {', '.join(unknown)}, which no loaded model answers. "
            f"Give {_NO_FINDINGS}, or any of these, separated by commas: {', '.join(sorted(valid_names))}."
        )
    return normalized


def _list_valid_names(task: Task[Any, Any]) -> list[str]:
    decisions = task.get_possible_decisions()
    abnormal_grades = [grade for grade in decisions.get(ECHO_FINDING, [])[1:] if grade != ABSTAIN]
    return [_normalize_name(name) for name in (*decisions, *(f"{ECHO_FINDING}:{grade}" for grade in abnormal_grades))]


def _normalize_name(name: str) -> str:
    """Return `name` in lower case with underscores, so that `Pleural effusion` equals `pleural_effusion`."""
    return ":".join(re.sub(r"[\s-]+", "_", part.strip().lower()) for part in name.split(":"))
