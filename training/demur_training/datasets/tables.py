"""A table's columns as text, numbers, labels or paths. Every error names the file, the row and the column."""

import gzip
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from demur.errors import DataError
from demur.labels.cells import make_cell_error, read_text_table
from demur.labels.vocabulary import NO_VALUE, BlankPolicy, Label, is_qualifier, parse_cell, parse_label
from demur.labels.vocabulary import normalise_name as normalise_name


@dataclass(frozen=True)
class LabelTable:
    """A table of text cells, with accessors that validate a column."""

    path: Path
    cells: pd.DataFrame  # trimmed text under canonical column names, indexed by row number in the file

    def __contains__(self, column: str) -> bool:
        return column in self.cells.columns

    def select_rows(self, mask: pd.Series[bool]) -> LabelTable:
        return LabelTable(self.path, self.cells[mask])

    def get_column(self, column: str) -> pd.Series[str]:
        if column not in self:
            raise DataError(f"{self.path} has no column {column!r}. It has: {', '.join(self.cells.columns)}.")
        return self.cells[column]

    def get_text(self, column: str) -> pd.Series[str]:
        """Return `column`, which must exist and have no empty cell."""
        self.reject_rows(column, self.get_column(column) == "", "is empty")
        return self.cells[column]

    def get_identifiers(self, column: str) -> pd.Series[str]:
        """Return `column` with 12.0 normalised to 12, so that one patient cannot appear as two."""
        return self.get_text(column).str.replace(r"^(\d+)[.,]0+$", r"\1", regex=True)

    def get_optional_text(self, column: str) -> pd.Series[str]:
        """Return `column`, or empty strings if the table lacks it."""
        return self.cells[column] if column in self else pd.Series("", index=self.cells.index)

    def get_numbers(self, column: str) -> NDArray[np.float64]:
        """Return `column` as floats, NaN where empty or absent. A decimal comma is accepted."""
        text = self.get_optional_text(column)
        numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce")
        self.reject_rows(column, ~np.isfinite(numbers) & ~text.str.lower().isin(NO_VALUE), "is not a number")
        return numbers.to_numpy(dtype=np.float64)

    def get_choices(self, column: str, meanings: Mapping[str, str]) -> pd.Series[str]:
        """Map the canonical text of `column` through `meanings`, and reject any other value."""
        values = self.get_text(column).map(normalise_name).map(meanings)
        self.reject_rows(column, values.isna(), f"is not one of {', '.join(meanings)}")
        return values

    def parse_labels(
        self, column: str, grades: Sequence[str] = (), blank: BlankPolicy | None = None, advice: str = ""
    ) -> list[Label | None]:
        """Parse `column` with the vocabulary of a sheet. None is not assessed. `advice` is appended to an error."""
        texts = self.get_column(column)
        labels = {}
        for text in texts.unique():
            try:
                labels[text] = parse_cell(text, grades, blank)
            except ValueError as error:
                self.reject_rows(column, texts == text, f"{error}{advice}")
        return [labels[text] for text in texts]

    def is_label_column(self, column: str) -> bool:
        """Return whether most of the values in `column` are binary labels, and not notes, dates, sides or sizes."""
        label_count = 0
        value_count = 0
        for text, count in self.get_column(column).value_counts().items():
            with suppress(ValueError):
                if is_qualifier(str(text)) or parse_label(str(text)) is None:
                    continue
                label_count += count
            value_count += count
        return 2 * label_count > value_count

    def get_paths(self, column: str) -> pd.Series[str]:
        """Return `column` as paths relative to the table's directory. Either kind of slash is accepted."""
        return self.get_text(column).map(lambda name: str(self.path.parent / name.replace("\\", "/")))

    def reject_rows(self, column: str, is_invalid: pd.Series[bool] | NDArray[np.bool_], cause: str) -> None:
        """Raise `DataError` for the first row in the mask `is_invalid`, if there is one."""
        if is_invalid.any():
            rows = self.cells.index[np.asarray(is_invalid)]
            raise make_cell_error(
                self.path, rows[0], column, str(self.cells.loc[rows[0], column]), cause, len(rows) - 1
            )


def find_table(data: Path, names: Iterable[str]) -> Path:
    """Return `data` if it is a file, else the one table in that directory that matches a glob in `names`."""
    if data.is_file():
        return data
    if not data.is_dir():
        raise DataError(f"{data} does not exist.")
    for name in (*names, "*.csv"):
        matches = sorted(data.glob(name))
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise DataError(f"{data} holds several tables ({', '.join(match.name for match in matches)}). Name one.")
    raise DataError(f"{data} holds no CSV table.")


def read_table(path: Path, keys: set[str]) -> LabelTable:
    """Read the table at `path`. Its header is the first row with a column named in `keys`."""
    table = read_text_table(read_table_bytes(path), str(path), keys.__contains__, " or ".join(sorted(keys)))
    rows = {row.number: [row.cells.get(column, "") for column in table.columns] for row in table.rows if row.cells}
    return LabelTable(path, pd.DataFrame(list(rows.values()), list(rows), table.columns, dtype=str))


def read_table_bytes(path: Path) -> bytes:
    """Return the content of `path`, decompressed if its suffix is .gz."""
    try:
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError) as error:
        raise DataError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error
