"""Reads the worksheets of an xlsx workbook as lines of text."""

import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from demur.errors import DataError, InputError, translate_decoding_errors

_MAX_XML_BYTES = 100_000_000
_MAX_WORKBOOK_CELLS = 5_000_000
_HIDDEN_ROW_TAG = re.compile(rb"""<(?:\w+:)?row\s[^<>]*\bhidden=["'](?:1|true)["'][^<>]*>""")

NumberedLines = Iterator[tuple[int, list[str]]]


@dataclass(frozen=True)
class Worksheet:
    """A worksheet that has at least one value."""

    title: str
    is_visible: bool
    lines: NumberedLines  # a vertically merged cell is repeated in each of its rows
    hidden_rows: frozenset[int]  # the numbers of the rows that a user or a filter has hidden


def read_worksheets(data: bytes, name: str) -> list[Worksheet]:
    """Return the non-empty worksheets of the workbook `data`, in order. `name` names it in a `DataError`."""
    worksheets = []
    try:
        with translate_decoding_errors("workbook"), zipfile.ZipFile(io.BytesIO(data)) as archive:
            _check_workbook_size(archive, name)
            workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
            hidden_rows = _find_hidden_rows(archive)
            for metadata in workbook.sheets_metadata:
                if metadata.typ == SheetTypeEnum.WorkSheet and (grid := _read_grid(workbook, metadata.name)):
                    lines = enumerate((list(map(_format_cell, line)) for line in grid), 1)
                    is_visible = metadata.visible == SheetVisibleEnum.Visible
                    worksheets.append(Worksheet(metadata.name, is_visible, lines, hidden_rows[metadata.name]))
    except InputError as error:
        raise DataError(f"{name}: {error.detail}") from error
    return worksheets


def _read_grid(workbook: CalamineWorkbook, title: str) -> list[list[Any]]:
    sheet = workbook.get_sheet_by_name(title, load_merged_cells=True)
    grid: list[list[Any]] = sheet.to_python(False, preserve_errors=True)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for line in grid[top + 1 : bottom + 1]:
            line[left : left + 1] = grid[top][left : left + 1]
    return grid


def _find_hidden_rows(archive: zipfile.ZipFile) -> dict[str, frozenset[int]]:
    """Return the numbers of the hidden rows by worksheet title. Calamine does not expose them."""
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {relationship.get("Id"): relationship.get("Target", "") for relationship in relationships}
    hidden_rows = {}
    for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
        # The attribute's namespace differs between transitional and strict OOXML.
        target = next(targets[value] for attribute, value in sheet.items() if attribute.endswith("}id"))
        tags = _HIDDEN_ROW_TAG.findall(archive.read(target[1:] if target.startswith("/") else f"xl/{target}"))
        numbers = re.findall(rb"""\sr=["'](\d+)""", b"".join(tags))
        hidden_rows[sheet.get("name", "")] = frozenset(map(int, numbers))
    return hidden_rows


def _check_workbook_size(archive: zipfile.ZipFile, name: str) -> None:
    """Reject an oversized workbook. A worksheet loads as a dense grid, so one distant cell could take gigabytes."""
    parts = archive.infolist()
    if "xl/workbook.xml" not in archive.namelist() or any(
        part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for part in parts
    ):
        raise DataError(f"{name} is neither xlsx nor CSV. Save it as one of those.")
    if sum(part.file_size for part in parts) > _MAX_XML_BYTES:
        raise DataError(f"{name} unpacks to more than {_MAX_XML_BYTES // 10**6} MB. Save its table as CSV.")
    cell_count = 0
    for part in parts:
        references = re.findall(rb"""\sr=["']([A-Z]{1,3})(\d+)["'][^<>]*(?<!/)>""", archive.read(part))
        last_row = max((int(row) for _, row in references), default=0)
        last_column = max({column for column, _ in references}, key=_parse_column_number, default=b"")
        cell_count += last_row * _parse_column_number(last_column)
        if cell_count > _MAX_WORKBOOK_CELLS:
            raise DataError(
                f"{name} has values as far as row {last_row} and column {last_column.decode()}, which is more "
                f"than {_MAX_WORKBOOK_CELLS:,} cells. Delete the stray ones, or save its table as CSV."
            )


def _parse_column_number(letters: bytes) -> int:
    """Return 1 for A, and 27 for AA."""
    return sum((letter - 64) * 26**power for power, letter in enumerate(reversed(letters)))


def _format_cell(value: object) -> str:
    """Format a cell. A number beyond Excel's 15 digits keeps its exponent, so that it is rejected as an identifier."""
    if isinstance(value, float | int) and not isinstance(value, bool):
        return f"{value:.15g}"
    return value.value if isinstance(value, CellError) else str(value)
