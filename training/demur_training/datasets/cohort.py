"""Labelled studies with their network outputs, from an export or the records. A cohort has one row per file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from demur.imaging.dicom.header import ImageHeader
from demur.labels.vocabulary import Label
from demur.tasks.base import FileInference
from demur_training.datasets.splits import TRAIN

_TAGS = ("accession", "study_uid", "age_years", "sex", "view", "scanner", "study_date")


@dataclass(frozen=True)
class CohortCase:
    """One study with its labels."""

    key: str  # equal for the same case under another model
    patient: str
    inferences: list[FileInference[Any]]
    labels: dict[str, Label]
    complete: bool = True  # False if a file that may belong to it was lost
    weights: dict[str, float] = field(default_factory=dict)  # by finding: how many cases it stands for, if not one
    split: str = TRAIN
    cells: dict[str, str] = field(default_factory=dict)  # its row of the sheet


class UnmatchedItem(NamedTuple):
    """A sheet row or a file that is excluded from the metrics."""

    kind: str
    name: str
    detail: str


@dataclass(frozen=True)
class Cohort:
    name: str
    rows: (
        pd.DataFrame
    )  # the columns of `build_tag_columns`, a `CohortCase`'s fields, and file, fingerprint, digest, item and simulated
    unmatched: list[UnmatchedItem]
    notes: list[str]  # they name no patient or study
    unproven: frozenset[str]  # findings whose negative answers have too few outcomes to be judged
    unknown_ppv: frozenset[str]  # those of `unproven` whose positive answers have too few as well

    @classmethod
    def from_cases(
        cls,
        name: str,
        cases: list[CohortCase],
        unmatched: Sequence[UnmatchedItem] = (),
        notes: Sequence[str] = (),
        unproven: frozenset[str] = frozenset(),
        unknown_ppv: frozenset[str] = frozenset(),
    ) -> Cohort:
        files = [(case, reading) for case in cases for reading in case.inferences]
        rows = pd.DataFrame(
            {"case": case.key, "file": reading.file, "fingerprint": reading.fingerprint, "item": reading.item}
            | {name: getattr(case, name) for name in ("patient", "labels", "complete", "weights", "split", "cells")}
            | {"simulated": reading.header.simulated, "digest": reading.digest}
            for case, reading in files
        ).join(build_tag_columns([reading.header for _, reading in files]))
        counts = ", ".join(f"{kind}: {count:,}" for kind, count in Counter(item.kind for item in unmatched).items())
        all_notes = [*notes, f"Not counted ({counts})."] if counts else list(notes)
        return cls(name, rows, list(unmatched), all_notes, unproven, unknown_ppv)

    def select_rows(self, mask: NDArray[np.bool_]) -> Cohort:
        return replace(self, rows=self.rows[mask].reset_index(drop=True))


def build_tag_columns(headers: Sequence[ImageHeader]) -> pd.DataFrame:
    """Return the columns accession, study_uid, sex, view, scanner and study_date (empty if unknown) and age (NaN)."""
    tags = pd.DataFrame([[getattr(header, tag) for tag in _TAGS] for header in headers], columns=list(_TAGS))
    return tags.drop(columns="age_years").fillna("").astype(str).assign(age=tags["age_years"].astype(float))


def add_cohort_columns(rows: pd.DataFrame, keys: pd.Series[str], headers: Sequence[ImageHeader]) -> pd.DataFrame:
    """Return a table's `rows` with a cohort's columns. DICOM attributes fill the cells that the table lacks."""
    tags = build_tag_columns(headers).set_axis(rows.index)
    stated = rows.reindex(columns=tags.columns).astype(object)
    filled = stated.mask(stated.isna() | (stated == ""), tags).astype(tags.dtypes)
    unweighted = pd.Series([{}] * len(rows), rows.index, object)
    rows = rows.drop(columns=tags.columns, errors="ignore").join(filled)
    return rows.assign(case=keys, complete=True, weights=unweighted)


def get_case_weights(rows: pd.DataFrame, findings: Sequence[str]) -> NDArray[np.float64]:
    """Return the weights as (rows, findings). For a weighted finding, a case without its label has weight 0."""
    weighted = {name for row_weights in rows["weights"] for name in row_weights}
    weights = [[row_weights.get(name, name not in weighted) for name in findings] for row_weights in rows["weights"]]
    return np.array(weights, np.float64).reshape(len(rows), len(findings))
