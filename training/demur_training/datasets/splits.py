"""Splits and folds that keep all of a patient's files together."""

import hashlib

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from demur.errors import DataError
from demur_training.datasets.tables import LabelTable

TRAIN = "train"
VALIDATION = "val"
TEST = "test"
ALL = "all"
_SPLIT_NAMES = {
    "train": TRAIN,
    "training": TRAIN,
    "val": VALIDATION,
    "valid": VALIDATION,
    "validate": VALIDATION,
    "validation": VALIDATION,
    "test": TEST,
    "testing": TEST,
}


def read_declared_splits(table: LabelTable, column: str = "split") -> pd.Series[str]:
    """Return each row's split. Without `column`, every row is in the training split."""
    return table.get_choices(column, _SPLIT_NAMES) if column in table else pd.Series(TRAIN, index=table.cells.index)


def reject_split_overlap(rows: pd.DataFrame, column: str, noun: str) -> None:
    """Raise if a value of `column` occurs in two splits. `noun` names such a value in the message."""
    leaking = rows[rows.groupby(column)["split"].transform("nunique") > 1]
    if not leaking.empty:
        first = leaking[leaking[column] == leaking[column].iloc[0]].drop_duplicates("split")
        locations = " and ".join(f"{split} ({file})" for split, file in zip(first["split"], first["file"], strict=True))
        raise DataError(
            f"The split leaks: one {noun} stands in {locations}. "
            f"{leaking[column].nunique()} in all stand in more than one split."
        )


def assign_holdout_split(rows: pd.DataFrame, fraction: float, split: str = VALIDATION) -> pd.DataFrame:
    """Move `fraction` of the training patients to `split`, unless the table already has rows in that split."""
    patients = _sort_by_hash(rows.loc[rows["split"] == TRAIN, "patient"])
    if len(patients) < 2:
        raise DataError(f"Training needs at least two training patients; the table has {len(patients)}.")
    if (rows["split"] == split).any():
        return rows
    is_held_out = rows["patient"].isin(patients[: max(1, round(fraction * len(patients)))])
    return rows.assign(split=rows["split"].mask(is_held_out, split))


def select_split_rows(rows: pd.DataFrame, split: str | None, preferred: tuple[str, ...]) -> NDArray[np.bool_]:
    """Return the mask of `split`; by default of the first of `preferred` that exists, else of all rows."""
    present = set(rows["split"])
    split = split or next((name for name in preferred if name in present), ALL)
    if split != ALL and split not in present:
        raise DataError(f"The table has no split named {split!r}. Choose from: {', '.join([*sorted(present), ALL])}.")
    return np.asarray(rows["split"].isin(present if split == ALL else {split}))


def sort_by_fingerprint(rows: pd.DataFrame) -> pd.DataFrame:
    """Sort the rows by fingerprint, and rename each patient to their lowest fingerprint.

    Folds and resamples then depend only on file content, so a table, a sheet and records give the same result.
    """
    rows = rows.sort_values("fingerprint", kind="stable")
    return rows.assign(patient=rows.groupby("patient")["fingerprint"].transform("min").astype(str))


def assign_patient_folds(patients: pd.Series[str], count: int) -> NDArray[np.int64]:
    """Return the fold index of each row, for `count` folds."""
    fold = {patient: index % count for index, patient in enumerate(_sort_by_hash(patients))}
    return np.asarray(patients.map(fold), dtype=np.int64)


def _sort_by_hash(patients: pd.Series[str]) -> list[str]:
    """Return the distinct patients in an order that depends on neither the row order nor a seed."""
    return sorted(set(patients), key=lambda patient: hashlib.sha256(patient.encode()).digest())
