"""Reads an echo label table: one row per clip or still, with its study's grade."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from rich.console import Console

from demur.errors import DataError
from demur.labels.vocabulary import normalise_name
from demur.schemas.results import ABSTAIN
from demur_training.datasets.labels import GRADES, PARASTERNAL, UNKNOWN
from demur_training.datasets.splits import read_declared_splits, reject_split_overlap
from demur_training.datasets.tables import LabelTable, find_table, read_table
from demur_training.echo import tmed

_PARASTERNAL_PATTERN = "|".join([*map(normalise_name, PARASTERNAL), "parasternal"])
_MISSING_VIEW_VALUES = ("", "unknown", "na", "n_a", "nan", "null", "not_provided")


@dataclass(frozen=True)
class EchoTableOptions:
    """The class names and subgroup columns of a label table, from --class and --subgroup."""

    classes: tuple[str, ...] = GRADES  # from normal to worst
    subgroups: tuple[str, ...] = ()  # columns to report by

    def __post_init__(self) -> None:
        names = {normalise_name(name) for name in self.classes} - {"", ABSTAIN}
        if len(names) < max(2, len(self.classes)):
            raise DataError(f"Name at least two classes, each once, and none of them {ABSTAIN!r}.")


@dataclass(frozen=True)
class EchoSet:
    name: str
    classes: tuple[str, ...]
    rows: pd.DataFrame  # file, patient, study, split, grade (an index into `classes`), parasternal (1 or 0), view
    subgroups: pd.DataFrame  # text, with the index of the whole table's rows

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def graded(self) -> NDArray[np.bool_]:
        """The mask of labelled rows that may be parasternal. Other views do not show the aortic valve."""
        return np.asarray((self.rows["parasternal"] != 0) & (self.rows["grade"] != UNKNOWN))

    def select_rows(self, keep: NDArray[np.bool_] | pd.Series[bool]) -> EchoSet:
        return replace(self, rows=self.rows[np.asarray(keep)])

    def select_split(self, name: str) -> EchoSet:
        return self.select_rows(self.rows["split"] == name)


def read_echo_set(data: Path, columns: EchoTableOptions | None = None) -> EchoSet:
    """Read a manifest or a TMED-2 table. `parasternal` may be UNKNOWN, and so may `grade`."""
    columns = columns or EchoTableOptions()
    table = read_table(find_table(data, ("manifest.csv", "labels.csv", *tmed.TABLES)), {"file", tmed.KEY})
    if is_tmed := "file" not in table:
        table = tmed.convert_to_manifest(table)
    files = table.get_paths("file")
    patients = table.get_identifiers("patient_id")
    views = table.get_optional_text("view").map(normalise_name)
    table.reject_rows("file", files.duplicated(), "is listed twice")
    labelled = table.select_rows(table.get_optional_text("label") != "") if is_tmed else table
    rows = pd.DataFrame(
        {
            "file": files,
            "patient": patients,
            # Sites number studies within a patient, so the patient is part of the key.
            "study": patients + "\n" + table.get_identifiers("study_id"),
            "split": read_declared_splits(table),
            "grade": _parse_grades(labelled, columns.classes).reindex(files.index, fill_value=UNKNOWN),
            "parasternal": views.str.contains(_PARASTERNAL_PATTERN)
            .astype(int)
            .mask(views.isin(_MISSING_VIEW_VALUES), UNKNOWN),
            "view": views.str.extract("(plax|psax)", expand=False).fillna("parasternal"),
        }
    )
    labelled_rows = rows.loc[labelled.cells.index]
    differing = labelled_rows["grade"] != labelled_rows.groupby("study")["grade"].transform("first")
    labelled.reject_rows("label", differing, "differs from the rest of its study")
    reject_split_overlap(rows, "patient", "patient")
    # Any string is a valid view, so a misspelt PLAX cannot be rejected. The counts make it visible.
    if counts := [f"{count} {view}" for view, count in views[rows["parasternal"] == 0].value_counts().items()]:
        Console(stderr=True).out(f"Views that are not parasternal, and so not graded: {', '.join(counts)}.")
    subgroups = pd.DataFrame(
        {name: table.get_column(name) for name in map(normalise_name, columns.subgroups)}, rows.index
    )
    name = "TMED-2" if is_tmed else table.path.resolve().parent.name
    return EchoSet(name, columns.classes, rows.reset_index(drop=True), subgroups.reset_index(drop=True))


def _parse_grades(table: LabelTable, classes: tuple[str, ...]) -> pd.Series[int]:
    """Return each row's index into `classes`, or UNKNOWN for a label that is uncertain or not assessed."""
    table.get_text("label")  # rejects empty cells
    labels = table.parse_labels("label", classes, advice=". Name a model's classes with --class, from normal to worst")
    indices = [classes.index(label) if isinstance(label, str) else UNKNOWN for label in labels]
    return pd.Series(indices, table.cells.index, int)
