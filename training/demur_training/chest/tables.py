"""Reads chest label tables: CheXpert, MIMIC-CXR-JPG, NIH ChestX-ray14 or a plain CSV, detected by their columns."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from demur.errors import DataError
from demur.imaging.terms import RadiographView, has_unknown_age_unit, parse_age_years, parse_view
from demur.labels.vocabulary import BlankPolicy, normalise_name
from demur_training.datasets.labels import MISSING
from demur_training.datasets.splits import TEST, TRAIN, read_declared_splits, reject_split_overlap
from demur_training.datasets.tables import LabelTable, find_table, read_table

FIVE_FINDINGS = ("cardiomegaly", "edema", "consolidation", "atelectasis", "pleural_effusion")

_TABLES = (
    "labels.csv",
    "train.csv",
    "CheXpert*batch 1*/train.csv",
    "Data_Entry_2017_v2020.csv",
    "Data_Entry_2017*.csv",
    "mimic-cxr-*-chexpert.csv",
    "mimic-cxr-*-chexpert.csv.gz",
)
_SYNONYMS = {"effusion": "pleural_effusion", "airspace_opacity": "lung_opacity"}  # NIH's, and MIMIC's test table's
_NOT_LABELS = re.compile(
    r"file|path|patient_id|subject_id|study_id|split|age|sex|view|ap_pa|frontal_lateral|no_finding|votes\d+_.*"
)
_RSNA_CLASSES = "rsna-classes.csv"
_RSNA_LABELS = ("lung_opacity", "abnormal")
# The middle class holds opacities that do not suggest pneumonia, so it is no negative for opacity.
_RSNA_MEANINGS = {"normal": (0, 0), "no_lung_opacity_not_normal": (MISSING, 1), "lung_opacity": (1, 1)}
_NO_VALUE = ("", "unknown", "na", "n_a", "nan", "null")


@dataclass(frozen=True)
class ChestSet:
    name: str
    rows: pd.DataFrame  # file, patient, split, age, sex, view
    labels: pd.DataFrame  # one column per finding: 1, 0, UNCERTAIN or MISSING
    votes: pd.DataFrame  # for the findings that have them, the fraction of readers who voted positive

    def __len__(self) -> int:
        return len(self.rows)

    def select_rows(self, mask: NDArray[np.bool_] | pd.Series[bool]) -> ChestSet:
        mask = np.asarray(mask)
        return replace(self, rows=self.rows[mask], labels=self.labels[mask], votes=self.votes[mask])

    def select_split(self, name: str) -> ChestSet:
        return self.select_rows(self.rows["split"] == name)

    def get_label_array(self, findings: tuple[str, ...]) -> NDArray[np.int8]:
        if absent := [finding for finding in findings if finding not in self.labels]:
            raise DataError(
                f"{self.name} has no labels for {', '.join(absent)}. It has: {', '.join(self.labels.columns)}."
            )
        return self.labels[list(findings)].to_numpy(dtype=np.int8, copy=True)

    def get_vote_array(self, findings: tuple[str, ...]) -> NDArray[np.float64]:
        return self.votes.reindex(columns=list(findings)).to_numpy(dtype=np.float64)


def read_chest_set(data: Path, blank: BlankPolicy | None = None, findings: tuple[str, ...] = ()) -> ChestSet:
    """Return the table's frontal images. A column in `findings` must hold labels; others are read if they do."""
    path = find_table(data, _TABLES)
    # MIMIC's radiologists' table names only studies.
    keys = {"file", "path", "image_index", "study_id" if path.name.startswith("mimic-cxr") else "subject_id"}
    table = read_table(path, keys)
    if "image_index" in table:
        rows, labels = _read_nih_table(table)
    else:
        read_rows = (
            _read_plain_rows if "file" in table else _read_chexpert_rows if "path" in table else _read_mimic_rows
        )
        # CheXpert's labeller, which MIMIC shares, leaves a blank where the report does not mention a finding.
        blank = blank or (None if read_rows is _read_plain_rows else BlankPolicy.NEGATIVE)
        rows = read_rows(table)
        labels = _read_labels(table, blank, findings)
    labels = labels.rename(
        columns={old: new for old, new in _SYNONYMS.items() if "file" not in table and new not in labels}
    )
    if (classes := table.path.with_name(_RSNA_CLASSES)).exists() and "file" in table:
        labels = labels.join(_read_rsna_labels(classes, rows["file"]).drop(columns=labels.columns, errors="ignore"))
    rows = rows[rows["view"].isin(["PA", "AP", ""])]
    if rows.empty:
        raise DataError(f"{table.path} lists no frontal (PA or AP) image.")
    reject_split_overlap(rows, "patient", "patient")
    aligned = (frame.loc[rows.index].reset_index(drop=True) for frame in (labels, _read_votes(table)))
    return ChestSet(table.path.resolve().parent.name, rows.reset_index(drop=True), *aligned)


def _build_rows(table: LabelTable, **columns: pd.Series[str] | NDArray[np.float64] | str | float) -> pd.DataFrame:
    rows = pd.DataFrame(columns, index=table.cells.index)
    return rows.assign(sex=rows["sex"].str[:1].str.upper())


def _read_plain_rows(table: LabelTable) -> pd.DataFrame:
    files = table.get_paths("file")
    table.reject_rows("file", files.duplicated(), "is listed twice")
    return _build_rows(
        table,
        file=files,
        patient=table.get_identifiers("patient_id"),
        split=read_declared_splits(table),
        age=_read_ages(table, "age"),
        sex=table.get_optional_text("sex"),
        view=_read_views(table, "view"),
    )


def _parse_views(words: pd.Series[str]) -> pd.Series[str]:
    """Parse views as the service parses a tag. A frontal view without direction is empty, and other text is NaN."""
    named = {word: parse_view(word) for word in set(words)}
    return words.map(
        {word: "" if view is RadiographView.FRONTAL else view.name for word, view in named.items() if view}
    )


def _read_views(table: LabelTable, column: str) -> pd.Series[str]:
    """Return the views in `column`. Unknown text is an error, because rows of other views are dropped."""
    words = table.get_optional_text(column)
    views = _parse_views(words).mask(words.map(normalise_name).isin(_NO_VALUE), "")
    table.reject_rows(column, views.isna(), "is not PA, AP, frontal, lateral or empty")
    return views


def _read_ages(table: LabelTable, column: str) -> NDArray[np.float64]:
    """Return ages in years, parsed as the service parses a tag: a placeholder such as 0 or 999 is NaN."""
    text = table.get_optional_text(column)
    table.reject_rows(column, ~text.str.match(r"-?\d") & ~text.map(normalise_name).isin(_NO_VALUE), "is not an age")
    table.reject_rows(column, text.map(has_unknown_age_unit), "has an unknown or ambiguous unit; give the age in years")
    return text.map({value: parse_age_years(value) for value in set(text)}).to_numpy(np.float64)


def _read_chexpert_rows(table: LabelTable) -> pd.DataFrame:
    # Paths start with the data set's top directory, which users rename.
    parts = table.get_text("path").str.replace("\\", "/").str.extract(r"([^/]+)/(patient\d+)/(.*)")
    table.reject_rows("path", parts[0].isna(), "has no patient directory")
    # Stanford's download has the training patients in batch directories, next to the tables' directory.
    directory = table.path.parent
    batched = {path.name: str(path) for path in directory.resolve().parent.glob("CheXpert*batch*/patient*")}
    sibling_directories = f"{directory}/" + parts[0] + "/" + parts[1]
    patients = sibling_directories.where(
        sibling_directories.map(os.path.isdir) | ~parts[1].isin(batched), parts[1].map(batched)
    )
    lateral = (table.get_optional_text("frontal_lateral").map(normalise_name) == "lateral") | parts[2].str.contains(
        "_lateral"
    )
    return _build_rows(
        table,
        file=patients + "/" + parts[2],
        patient=parts[1],
        split=TRAIN,
        age=_read_ages(table, "age"),
        sex=table.get_optional_text("sex"),
        view=_read_views(table, "ap_pa").mask(lateral, RadiographView.LATERAL.name),
    )


def _read_mimic_rows(table: LabelTable) -> pd.DataFrame:
    """Return one row per image, indexed by its study's row in `table`. Studies without labels are omitted."""
    split, metadata = (
        read_table(find_table(table.path.parent, [f"mimic-cxr-*-{name}.csv{end}" for end in ("", ".gz")]), {"dicom_id"})
        for name in ("split", "metadata")
    )
    subject, study, image = (split.get_text(column) for column in ("subject_id", "study_id", "dicom_id"))
    views = dict(
        zip(metadata.get_text("dicom_id"), _parse_views(metadata.get_optional_text("viewposition")), strict=True)
    )
    rows = _build_rows(
        split,
        file=f"{table.path.parent}/files/p" + subject.str[:2] + "/p" + subject + "/s" + study + "/" + image + ".jpg",
        patient=subject,
        split=read_declared_splits(split),
        age=np.nan,
        sex="",
        view=image.map(views).fillna("UNKNOWN"),
    )
    label_row = study.map(dict(zip(table.get_text("study_id"), table.cells.index, strict=True))).dropna()
    return rows.loc[label_row.index].set_axis(pd.Index(label_row.astype(int)))


def _read_nih_table(table: LabelTable) -> tuple[pd.DataFrame, pd.DataFrame]:
    directory = table.path.parent
    paths = {path.name: str(path) for path in directory.glob("images*/**/*.*")}
    test_list = directory / "test_list.txt"
    test_files = test_list.read_text(encoding="utf-8-sig").split() if test_list.exists() else []
    rows = _build_rows(
        table,
        file=table.get_text("image_index").map(lambda name: paths.get(name, str(directory / "images" / name))),
        patient=table.get_text("patient_id"),
        split=table.get_text("image_index").isin(test_files).map({True: TEST, False: TRAIN}),
        age=_read_ages(table, "patient_age"),
        sex=table.get_optional_text("patient_gender" if "patient_gender" in table else "patient_sex"),
        view=_read_views(table, "view_position"),
    )
    labels = table.get_text("finding_labels").str.get_dummies("|").rename(columns=normalise_name)
    labels = labels.drop(columns="no_finding", errors="ignore")
    return rows, labels.astype(np.int8)


def _read_rsna_labels(path: Path, files: pd.Series[str]) -> pd.DataFrame:
    """Return the labels of `files` from the radiologists' classes of the RSNA Pneumonia Detection Challenge."""
    table = read_table(path, {"rsna_class"})
    classes = table.get_choices("rsna_class", {name: name for name in _RSNA_MEANINGS})
    known = dict(zip(table.get_paths("file"), classes.map(_RSNA_MEANINGS), strict=True))
    values = [known.get(file, (MISSING, MISSING)) for file in files]
    return pd.DataFrame(values, index=files.index, columns=list(_RSNA_LABELS), dtype=np.int8)


def _read_labels(table: LabelTable, blank: BlankPolicy | None, findings: tuple[str, ...]) -> pd.DataFrame:
    labels = {}
    for column in table.cells.columns:
        if _NOT_LABELS.fullmatch(column):
            continue
        if column in (*findings, *FIVE_FINDINGS) or table.is_label_column(column):
            values = [MISSING if label is None else label for label in table.parse_labels(column, blank=blank)]
            labels[column] = pd.Series(values, table.cells.index, np.int8)
    if not labels:
        raise DataError(f"{table.path} has no column of labels (1, 0 or -1).")
    return pd.DataFrame(labels)


def _read_votes(table: LabelTable) -> pd.DataFrame:
    """Return the vote fractions. A column `votes5_edema` counts the positive votes among five readers."""
    fractions = {}
    for column in table.cells.columns:
        if match := re.fullmatch(r"votes([1-9]\d*)_(.+)", column):
            fraction = table.get_numbers(column) / int(match[1])
            table.reject_rows(column, (fraction < 0) | (fraction > 1), f"is not a count from 0 to {match[1]}")
            fractions[match[2]] = fraction
    return pd.DataFrame(fractions, index=table.cells.index)
