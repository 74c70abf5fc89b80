"""Detecting that an outcome contradicts a stored reading, which its sender may not have seen."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from demur.errors import Code, InputError
from demur.labels.vocabulary import Label
from demur.records.schema import to_datetime
from demur.schemas.results import TRIAGE


class Reading(BaseModel):
    """The stored label of one finding, and the change that set it."""

    label: Label | None = Field(description="Null if it was withdrawn.")
    time: datetime
    key: str | None = Field(description="The sender's API key, as the audit line names it.")
    source: str | None


class OutcomeRow(BaseModel):
    """An outcome's position in its request, and its study."""

    row: int
    worksheet: str | None
    accession: str | None
    study_uid: str | None


class LabelConflict(OutcomeRow):
    record_id: int | None = Field(description="Null if the study has no record yet.")
    version: int = Field(description="The study's `outcome_version` after the request.")
    finding: str
    sent: Label | None
    current: Reading = Field(description="What was stored before the request.")


class NormalWithFindings(OutcomeRow):
    findings: list[str] = Field(description="Those that are labelled present.")


class ConflictError(InputError):
    """An outcome names an outdated version, and contradicts a stored reading."""

    def __init__(self, conflicts: Sequence[LabelConflict]) -> None:
        findings = ", ".join(dict.fromkeys(conflict.finding for conflict in conflicts))
        super().__init__(
            Code.CONFLICT,
            f"The outcome has changed since the version that was sent, and now differs in {findings}. Nothing was "
            "stored. To overwrite it, send the version that `conflicts` gives.",
        )
        self.conflicts = conflicts


@dataclass
class OutcomeState:
    """The stored outcome of one record, or of a study that has no record yet."""

    version: int = 0
    # By finding, the last row of `outcomes` that names it. None if it is unknown whether that row is this study's.
    last_rows: dict[str, Any] = field(default_factory=dict)
    pending_labels: dict[str, Label | None] = field(default_factory=dict)  # from earlier rows of the request

    @classmethod
    def from_history(cls, rows: Sequence[Any]) -> OutcomeState:
        return cls(len(rows), {finding: row for row in rows for finding in row.labels})

    def is_changed_by(self, labels: Mapping[str, Label | None]) -> bool:
        return any(self._is_different(finding, label) for finding, label in labels.items())

    def find_contradicted(self, labels: Mapping[str, Label | None]) -> Iterable[tuple[str, Reading]]:
        """Yield each finding of `labels` whose stored reading differs, with that reading."""
        for finding, label in labels.items():
            if (row := self.last_rows.get(finding)) and row.labels[finding] != label:
                time = to_datetime(row.time_ms)
                yield finding, Reading(label=row.labels[finding], time=time, key=row.key, source=row.source)

    def list_findings_contradicting_normal(self) -> list[str]:
        """Return the findings that are present after the request, if triage is then labelled normal."""
        labels = {finding: row.labels[finding] for finding, row in self.last_rows.items() if row} | self.pending_labels
        return [finding for finding, label in labels.items() if label == 1] if labels.get(TRIAGE) == 0 else []

    def _is_different(self, finding: str, label: Label | None) -> bool:
        if finding in self.pending_labels:
            return self.pending_labels[finding] != label
        if finding not in self.last_rows:
            return label is not None
        row = self.last_rows[finding]
        return row is None or row.labels[finding] != label
