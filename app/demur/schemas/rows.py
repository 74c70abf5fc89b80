"""The columns of CSV output and of `Prediction.rows`."""

from typing import NamedTuple


class ResultRow(NamedTuple):
    """One verdict or skipped file. New columns are appended, because programs may read them by index."""

    files: str
    finding: str
    decision: str
    probability: float | None
    uncertainty: float | None
    reason: str | None
    detail: str | None
    study_uid: str | None = None
    model_version: str | None = None
    accession: str | None = None
    study_date: str | None = None
    instance_uid: str | None = None
    view: str | None = None
    complete: bool | None = None
    priority: str | None = None
    impression: str | None = None
    not_excluded: bool = False  # True for a rule-in-only finding that was not flagged
    side: str | None = None
    zone: str | None = None
    cardiothoracic_ratio: float | None = None
