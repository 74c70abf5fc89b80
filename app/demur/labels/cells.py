"""Reads the cells of a CSV or xlsx table as text.

Every failure is a `DataError` that names the row and column. It may quote a cell, so it is never logged.
"""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import charset_normalizer

from demur.errors import DataError
from demur.labels.vocabulary import normalise_name
from demur.labels.workbook import NumberedLines, read_worksheets

_MAX_TITLE_ROWS = 20
_MAX_NAMED_COLUMNS = 16_384  # Excel's limit
_DELIMITERS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # those in which Excel saves text
_PADDING = " \t\r\n\xa0\u200b\ufeff"


@dataclass(frozen=True, slots=True)
class TextRow:
    """A non-empty row under the header. It is sparse, so its size does not depend on the number of columns."""

    number: int  # as a spreadsheet program shows it
    cells: dict[str, str]  # the trimmed, non-empty cells of the named columns
    first_text: str  # the first non-empty cell, even in a column without a heading
    worksheet: str | None  # as in `TextTable`
    is_hidden: bool

    @property
    def name(self) -> str:
        """The row's number, with its worksheet if the number alone is ambiguous."""
        return format_row_name(self.number, self.worksheet)


@dataclass(frozen=True)
class TextTable:
    """A header, and the rows under it."""

    columns: list[str]  # canonical names, without the columns that have no heading
    rows: Iterator[TextRow]  # parsed on demand, so that a caller can stop at a limit
    worksheet: str | None  # its title; None if the file has only one table


@dataclass(frozen=True)
class TextDocument:
    """The tables of a file: one for CSV, and one per visible worksheet with a header for xlsx."""

    tables: list[TextTable]
    ignored_worksheets: list[str]  # not empty, but hidden or without a header


@dataclass(frozen=True)
class _HeaderRow:
    number: int
    columns: list[str]  # canonical names; empty for a column without a heading
    following_lines: NumberedLines
    worksheet: str | None = None
    hidden_rows: frozenset[int] = frozenset()


def make_cell_error(
    name: object, row: int | str, column: str, text: str, cause: str, other_row_count: int = 0
) -> DataError:
    """Return the error for the cell `text` of the table `name`. `cause` is a predicate, such as "is empty"."""
    others = f" ({other_row_count} more rows have this fault.)" if other_row_count else ""
    subject = repr(text[:80]) if text else "the cell"
    return DataError(f"{name}, row {row}, column {column!r}: {subject} {cause}.{others}")


def format_row_name(number: int, worksheet: str | None) -> str:
    """Return the text that follows "row" in a message."""
    return str(number) if worksheet is None else f"{number} of worksheet {worksheet!r}"


def read_text_document(data: bytes, name: str, is_key: Callable[[str], bool], key_description: str) -> TextDocument:
    """Parse `data` as xlsx or CSV. `name` and `key_description` name the file and its key columns in errors.

    A header is the first row with a canonical column name that satisfies `is_key`. Rows above it are ignored.
    """
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise DataError(f"{name} is an old Excel file, or has a password. Save it as xlsx, with none.")
    if data.startswith(b"PK\x03\x04"):
        document = _read_workbook_tables(data, name, is_key)
    else:
        header = _find_csv_header(data, name, is_key)
        document = TextDocument([_build_table(header, name, is_key)] if header else [], [])
    if not document.tables:
        raise DataError(f"{name} has no header row with a column named {key_description}.")
    return document


def read_text_table(data: bytes, name: str, is_key: Callable[[str], bool], key_description: str) -> TextTable:
    """Return the only table of `data`. The parameters are those of `read_text_document`."""
    table, *other_tables = read_text_document(data, name, is_key, key_description).tables
    if other_tables:
        titles = ", ".join(str(table.worksheet) for table in (table, *other_tables))
        raise DataError(f"{name} has a table on several worksheets ({titles}). Keep one.")
    return replace(table, rows=require_rows(table.rows, name))


def require_rows[T](rows: Iterator[T], name: str) -> Iterator[T]:
    """Yield `rows`, or raise `DataError` if there are none."""
    first_row = next(rows, None)
    if first_row is None:
        raise DataError(f"{name} has no rows under its header.")
    yield first_row
    yield from rows


def _read_workbook_tables(data: bytes, name: str, is_key: Callable[[str], bool]) -> TextDocument:
    headers = []
    ignored_worksheets = []
    for worksheet in read_worksheets(data, name):
        if worksheet.is_visible and (header := _find_header(worksheet.lines, name, is_key)):
            headers.append(replace(header, worksheet=worksheet.title, hidden_rows=worksheet.hidden_rows))
        else:
            ignored_worksheets.append(worksheet.title)
    if len(headers) == 1:
        headers = [replace(headers[0], worksheet=None)]
    return TextDocument([_build_table(header, name, is_key) for header in headers], ignored_worksheets)


def _build_table(header: _HeaderRow, name: str, is_key: Callable[[str], bool]) -> TextTable:
    columns = [column for column in header.columns if column]
    if repeated := [column for column, count in Counter(columns).items() if count > 1]:
        row_name = format_row_name(header.number, header.worksheet)
        raise DataError(f"{name}, row {row_name}: the column {min(repeated)!r} appears twice.")
    return TextTable(columns, _iter_rows(header, name, next(filter(is_key, columns))), header.worksheet)


def _find_csv_header(data: bytes, name: str, is_key: Callable[[str], bool]) -> _HeaderRow | None:
    """Return the header under the delimiter that fits best."""
    # The first valid encoding is the right one. A minimal sample keeps the heuristics from ranking cp1252 above UTF-8.
    decoded = charset_normalizer.from_bytes(data, steps=1, chunk_size=1, cp_isolation=_ENCODINGS).best()
    if decoded is None:
        raise DataError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as xlsx or as 'CSV UTF-8'.")
    candidates = (
        _find_header(_iter_csv_lines(str(decoded), delimiter, name), name, is_key) for delimiter in _DELIMITERS
    )
    return min(filter(None, candidates), key=lambda header: (header.number, -len(header.columns)), default=None)


def _find_header(lines: NumberedLines, name: str, is_key: Callable[[str], bool]) -> _HeaderRow | None:
    """Consume `lines` up to the first row that has a key column."""
    for number, line in islice(lines, _MAX_TITLE_ROWS):
        if (count := len(line) - line.count("")) > _MAX_NAMED_COLUMNS:
            raise DataError(f"{name}, row {number} has {count:,} columns; the limit is {_MAX_NAMED_COLUMNS:,}.")
        columns = [cell and normalise_name(cell) for cell in line]
        if any(map(is_key, filter(None, columns))):
            return _HeaderRow(number, columns, lines)
    return None


def _iter_rows(header: _HeaderRow, name: str, key_column: str) -> Iterator[TextRow]:
    """Yield the rows under `header`, without empty rows and repeated headers."""
    width = len(header.columns)
    for number, line in header.following_lines:
        texts = {index: text for index, cell in enumerate(line) if cell and (text := cell.strip(_PADDING))}
        if not texts:
            continue
        if max(texts) >= width:
            row_name = format_row_name(number, header.worksheet)
            raise DataError(f"{name}, row {row_name} does not match its header: it has more cells than {width}.")
        cells = {column: text for index, text in texts.items() if (column := header.columns[index])}
        key = cells.get(key_column, "")
        if not (key[:1].isalpha() and normalise_name(key) == key_column):
            yield TextRow(number, cells, next(iter(texts.values())), header.worksheet, number in header.hidden_rows)


def _iter_csv_lines(text: str, delimiter: str, name: str) -> NumberedLines:
    """Yield each row's number and cells. An empty last line is appended, which an unclosed quotation would absorb."""
    number = 0
    line: list[str] = []
    try:
        stream = io.StringIO(text + "\n\n", newline=None)
        for number, line in enumerate(csv.reader(stream, delimiter=delimiter, skipinitialspace=True), 1):
            yield number, line
    except csv.Error as error:
        raise DataError(f"{name}, row {number + 1} cannot be read: {error}. Is a quotation mark left open?") from error
    if line:
        raise DataError(f"{name}, row {number}: a quotation mark is never closed.")
