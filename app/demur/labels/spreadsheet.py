"""Reads a sheet of studies: rows with an accession number or UID, and a column per finding."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from demur.errors import Code, DataError, RequestError
from demur.labels.cells import TextRow, TextTable, format_row_name, make_cell_error, read_text_document, require_rows
from demur.labels.vocabulary import (
    NO_VALUE,
    UNCERTAIN,
    BlankPolicy,
    FindingGrades,
    Label,
    match_finding,
    normalise_heading,
    normalise_name,
    parse_cell,
    parse_normal_cell,
)
from demur.schemas.results import TRIAGE

_ACCESSION_HEADING = re.compile(r"((study|exam)_?)?(accession|accn?)_?(number|num|no|nr|id)?")
_STUDY_UID_HEADING = re.compile(r"study_?(instance)?_?uid")
_READER_HEADING = re.compile(
    r"(reader|rater|radiologist|cardiologist|reporter|reviewer|observer|annotator|auditor|befunder|lecteur"
    r"|(read|reported|reviewed)_by)(_?(id|name|initials|no|number))?"
)
_NORMAL_HEADING = re.compile(r"normal(_(study|exam|cxr))?|no_findings?|nad")
_TOTAL_ROW_TITLES = ("total", "totals", "sum")
# Month abbreviations of Excel in English, German, French, Spanish and Italian.
_MONTH = (
    r"(janv?|jän|ene|gen|feb|févr?|mars?|mrz|mär|apr|avr|abr|ma[yig]|jun|juin|giu|jul|juil|lug|aug|août|ago"
    r"|sept?|set|o[ckt]t|nov|d[eéi][cz])\.?"
)
_CONVERTED_IDENTIFIER = re.compile(
    r"\d([.,]\d+)?e\+\d+|#+"
    r"|(\d{4}-\d\d-\d\d|(\d\d?[./-]){2}(19|20)\d\d|\d\d?/\d\d?/\d\d)( \d\d?(:\d\d){1,2})?|\d\d(:\d\d){2}"
    rf"|\d\d?[-./ ]+{_MONTH}([-./ ]+\d\d(\d\d)?)?|{_MONTH}[-/ ]\d\d",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class SheetStudy:
    """One study of a sheet. It has an accession number, a UID, or both."""

    row: int  # its first row
    worksheet: str | None  # None if the file has only one table
    accession: str | None
    study_uid: str | None
    labels: dict[str, Label]  # without the findings that were not assessed
    cells: dict[str, str]  # the non-empty cells of its first row by column, which may identify the patient

    @property
    def row_name(self) -> str:
        """The text that follows "row" in a message. It is unique in the sheet."""
        return format_row_name(self.row, self.worksheet)


@dataclass(frozen=True)
class Sheet:
    """The studies of a sheet, in row order."""

    studies: list[SheetStudy]
    findings: list[str]  # those that have a column
    other_columns: list[str]  # neither a key, a finding nor the reader
    columns: list[str]
    hidden_row_count: int  # of the rows that were read
    ignored_worksheets: list[str]  # hidden, or without a header


@dataclass(frozen=True)
class _TableLayout:
    """The meaning of a table's columns. The name of an absent column is empty."""

    accession_column: str
    study_uid_column: str
    reader_column: str
    normal_column: str
    columns_by_finding: dict[str, list[str]]  # triage may have two: Abnormal and Normal
    other_columns: list[str]


def read_sheet(
    data: bytes,
    findings: FindingGrades,
    blank: BlankPolicy | None = None,
    name: str = "The sheet",
    *,
    max_rows: int | None = None,
) -> Sheet:
    """Parse the CSV or xlsx `data` into each study's labels for `findings`.

    The tables of several worksheets are concatenated. A repeated row counts once, and the rows of different readers
    are votes. Raises `DataError` for an invalid cell or contradicting rows, and `RequestError` at the first row past
    `max_rows`.
    """
    document = read_text_document(data, name, is_study_column, "Accession Number or Study UID")
    layouts = _resolve_layouts(document.tables, findings, name)
    rows = (
        (row, layout)
        for table, layout in zip(document.tables, layouts, strict=True)
        for row in table.rows
        if normalise_name(row.first_text) not in _TOTAL_ROW_TITLES
    )
    readings = defaultdict[tuple[str | None, str | None], dict[str, SheetStudy]](dict)  # by study, then by reader
    hidden_row_count = 0
    for row_count, (row, layout) in enumerate(require_rows(rows, name), 1):
        if max_rows is not None and row_count > max_rows:
            raise RequestError(Code.TOO_LARGE, f"{name} exceeds the limit of {max_rows:,} rows. Send it in parts.")
        study = _parse_study(row, layout, findings, blank, name)
        reader = normalise_name(row.cells.get(layout.reader_column, ""))
        _check_agreement(readings[study.accession, study.study_uid].setdefault(reader, study), study, layout, name)
        hidden_row_count += row.is_hidden
    return Sheet(
        [_merge_votes(list(by_reader.values())) for by_reader in readings.values()],
        list(layouts[0].columns_by_finding),
        _merge_columns(layout.other_columns for layout in layouts),
        _merge_columns(table.columns for table in document.tables),
        hidden_row_count,
        document.ignored_worksheets,
    )


def is_study_column(column: str) -> bool:
    """Return whether the canonical heading `column` is that of an accession number or a study UID."""
    return bool(_ACCESSION_HEADING.fullmatch(column) or _STUDY_UID_HEADING.fullmatch(column))


def _merge_columns(column_lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(column for columns in column_lists for column in columns))


def _resolve_layouts(tables: list[TextTable], findings: FindingGrades, name: str) -> list[_TableLayout]:
    """Return each table's layout. All must have the same findings, since a misspelt heading would lose labels."""
    layouts = []
    for table in tables:
        table_name = name if table.worksheet is None else f"{name}, worksheet {table.worksheet!r}"
        layouts.append(_resolve_layout(table.columns, findings, table_name))
        if differing := layouts[0].columns_by_finding.keys() ^ layouts[-1].columns_by_finding.keys():
            raise DataError(
                f"{name}: only one of the worksheets {tables[0].worksheet!r} and {table.worksheet!r} has a column for "
                f"{min(differing)}. Give them the same header."
            )
    return layouts


def _resolve_layout(columns: list[str], findings: FindingGrades, name: str) -> _TableLayout:
    """Assign each column its meaning. Two columns with one meaning are an error."""
    columns_by_meaning: dict[str, str] = {}
    other_columns = []
    for column in columns:
        meaning = _classify_column(column, findings)
        if meaning is None:
            other_columns.append(column)
        elif (first := columns_by_meaning.setdefault(meaning, column)) != column:
            raise DataError(f"{name}: the columns {first!r} and {column!r} both mean {meaning}. Keep one.")
    columns_by_finding = {
        finding: [columns_by_meaning[finding]] for finding in findings if finding in columns_by_meaning
    }
    if normal_column := columns_by_meaning.get("a normal study", ""):
        columns_by_finding.setdefault(TRIAGE, []).append(normal_column)
    if not columns_by_finding:
        raise DataError(f"{name} has no column for any of: {', '.join(findings)}. It has: {', '.join(other_columns)}.")
    # With several such columns, as Radiologist and Reviewer, none tells the rows of a study apart for certain.
    reader_columns = list(filter(_READER_HEADING.fullmatch, other_columns))
    reader_column = reader_columns[0] if len(reader_columns) == 1 else "reader"
    return _TableLayout(
        columns_by_meaning.get("accession", ""),
        columns_by_meaning.get("study_uid", ""),
        reader_column,
        normal_column,
        columns_by_finding,
        [column for column in other_columns if column != reader_column],
    )


def _classify_column(column: str, findings: FindingGrades) -> str | None:
    """Return the key or the finding that `column` holds, "a normal study" for the inverse of triage, or None."""
    if is_study_column(column):
        return "accession" if _ACCESSION_HEADING.fullmatch(column) else "study_uid"
    if finding := match_finding(column, findings):
        return finding
    return "a normal study" if TRIAGE in findings and _NORMAL_HEADING.fullmatch(normalise_heading(column)) else None


def _parse_study(
    row: TextRow, layout: _TableLayout, findings: FindingGrades, blank: BlankPolicy | None, name: str
) -> SheetStudy:
    accession = _parse_identifier(row, layout.accession_column, name)
    study_uid = _parse_identifier(row, layout.study_uid_column, name)
    if not (accession or study_uid):
        key_column = layout.accession_column or layout.study_uid_column
        raise make_cell_error(name, row.name, key_column, "", "is empty, so the row names no study")
    labels: dict[str, Label] = {}
    for finding, columns in layout.columns_by_finding.items():
        # Of Normal and Abnormal, a reader often fills in only the one that applies.
        for column in [column for column in columns if column in row.cells] or columns:
            text = row.cells.get(column, "")
            try:
                if column == layout.normal_column:
                    label = parse_normal_cell(text, blank)
                else:
                    label = parse_cell(text, findings[finding], blank)
            except ValueError as error:
                raise make_cell_error(name, row.name, column, text, str(error)) from None
            if label is not None and labels.setdefault(finding, label) != label:
                raise make_cell_error(name, row.name, column, text, f"contradicts the column {columns[0]!r}")
    return SheetStudy(row.number, row.worksheet, accession, study_uid, labels, row.cells)


def _check_agreement(first: SheetStudy, repeat: SheetStudy, layout: _TableLayout, name: str) -> None:
    """Raise `DataError` if two rows of one study and one reader have different labels."""
    for finding, (column, *_) in layout.columns_by_finding.items():
        if first.labels.get(finding) != repeat.labels.get(finding):
            cause = f"contradicts row {first.row_name}, of the same study"
            if layout.reader_column in repeat.cells:
                cause += " and reader"
            else:
                cause += ". If they are the votes of different readers, name those in a column Reader"
            raise make_cell_error(name, repeat.row_name, column, repeat.cells.get(column, ""), cause)


def _merge_votes(readings: list[SheetStudy]) -> SheetStudy:
    """Label each finding as more than half of the readers who assessed it did, or else as uncertain."""
    if len(readings) == 1:
        return readings[0]
    votes = defaultdict[str, Counter[Label]](Counter)
    for reading in readings:
        for finding, label in reading.labels.items():
            votes[finding][label] += 1
    labels = {}
    for finding, counts in votes.items():
        ((label, count),) = counts.most_common(1)
        labels[finding] = label if 2 * count > counts.total() else UNCERTAIN
    return replace(readings[0], labels=labels)


def _parse_identifier(row: TextRow, column: str, name: str) -> str | None:
    """Return the identifier in `column`, without the apostrophe or ="..." that exports add to keep leading zeros."""
    text = row.cells.get(column, "")
    identifier = re.sub(r'^(?:\'(.*)|="(.*)"|(\d+)[.,]0{1,2})$', r"\1\2\3", text)
    if _CONVERTED_IDENTIFIER.fullmatch(identifier):
        cause = "has been turned into a rounded number or a date. Export it again, with the column formatted as text"
        raise make_cell_error(name, row.name, column, text, cause)
    if re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", identifier):
        raise make_cell_error(name, row.name, column, text, "is a formula's error, and names no study")
    return None if identifier.lower() in NO_VALUE else identifier
