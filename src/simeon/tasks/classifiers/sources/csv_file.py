"""Read one CSV file, as people save them.

Nothing is guessed. A cell that could mean two things is refused, with its line.
"""

import csv
import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from simeon.errors import FileError
from simeon.limits import MAX_TABLE_BYTES
from simeon.types import Array

_DELIMITERS = ",;\t|"
_HEADER_CHARACTERS = 65_536  # that are searched for the delimiter
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?", "-"}
_IS_MISSING = "is a missing value; fill it in, or remove the row"
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_WHOLE_WITH_DECIMAL = re.compile(r"^(\d+)[.,]0$")


def normalise(text: str) -> str:
    """Return a name or label in one form, whatever its case, spacing, Unicode form or final full stop."""
    return " ".join(unicodedata.normalize("NFKC", text).split()).casefold().rstrip(".")


def parse_number(cell: str) -> float:
    """Return the number in a cell, or NaN if it holds none."""
    if "_" in cell:  # which Python would skip
        return math.nan
    try:
        return float(cell)
    except ValueError:
        return math.nan


@dataclass(frozen=True)
class CsvFile:
    """The cells of a table, still as text.

    Attributes:
        lines: The number of each row's line in the file.
        columns: Each column's cells, under its normalised name.
    """

    path: Path
    lines: list[int]
    columns: dict[str, tuple[str, ...]]

    @classmethod
    def read(cls, path: Path) -> "CsvFile":
        """Read the file. Raises a FileError unless it has named columns of one length."""
        lines, rows = _read_rows(path)
        if len(rows) < 2:
            raise FileError(f"{path} needs a row of column names, and rows of data under it")
        header, *body = rows
        width = 1 + max(index for index, name in enumerate(header) if name.strip())
        for line, row in zip(lines[1:], body, strict=True):
            if len(row) < width or _has_text(row[width:]):
                raise FileError(
                    f"{path}, line {line}: it has {len(row)} cells, but line {lines[0]} names {width} columns"
                )
        names = [normalise(name) for name in header[:width]]
        for name, count in Counter(names).items():
            if name and count > 1:
                raise FileError(f"{path}: two columns are called {name!r}")
        columns = {}
        cells_by_column = zip(*body, strict=False)  # rows may have blank cells after the last column
        for number, (name, cells) in enumerate(zip(names, cells_by_column, strict=False), start=1):
            if name:
                columns[name] = cells
            elif _has_text(cells):
                raise FileError(f"{path}: column {number} has no name; if it numbers the rows, remove it")
        return cls(path, lines[1:], columns)

    def texts(self, column: str) -> list[str]:
        """Return a column's normalised cells, where 1, 1.0 and 1,0 are one. Raises a FileError for a gap."""
        texts = [normalise(cell) for cell in self.columns[column]]
        for row, text in enumerate(texts):
            if text in _MISSING:
                raise self._cell_error(row, column, _IS_MISSING)
        return [_WHOLE_WITH_DECIMAL.sub(r"\1", text) for text in texts]

    def numbers(self, columns: list[str]) -> Array:
        """Return those columns side by side. Raises a FileError for a cell that is not plainly a number."""
        has_decimal_commas = any(_has_decimal_comma(self.columns[name]) for name in columns)
        values = np.empty((len(self.lines), len(columns)))
        for index, name in enumerate(columns):
            cells = self.columns[name]
            if has_decimal_commas:  # a point is then in doubt, so make it fail
                cells = tuple(cell.replace(".", "?").replace(",", ".") for cell in cells)
            values[:, index] = [parse_number(cell) for cell in cells]
            is_number = np.isfinite(values[:, index])
            if not is_number.all():
                row = int(is_number.argmin())
                raise self._cell_error(row, name, _why_not_a_number(self.columns[name][row].strip()))
        return values

    def _cell_error(self, row: int, column: str, problem: str) -> FileError:
        cell = self.columns[column][row]
        return FileError(f"{self.path}, line {self.lines[row]}, column {column!r}: {cell!r:.60} {problem}")


def _read_rows(path: Path) -> tuple[list[int], list[list[str]]]:
    """Return the line numbers and the cells of the rows that are not blank."""
    lines = []
    rows = []
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise FileError(f"{path} is larger than the limit of {MAX_TABLE_BYTES:,} bytes: use an .npz")
        text = path.read_text(encoding="utf-8-sig")
        header = text.lstrip()[:_HEADER_CHARACTERS].partition("\n")[0]
        delimiter = max(_DELIMITERS, key=header.count)
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
        for row in reader:
            if _has_text(row):
                lines.append(reader.line_num)
                rows.append(row)
    except UnicodeDecodeError as error:
        raise FileError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from error
    except (OSError, csv.Error) as error:
        raise FileError(f"cannot read {path}: {error}") from error
    return lines, rows


def _has_text(cells: Sequence[str]) -> bool:
    return any(map(str.strip, cells))


def _has_decimal_comma(cells: Sequence[str]) -> bool:
    """Return whether some number has a comma that cannot be separating thousands."""
    with_commas = (cell.strip() for cell in cells if "," in cell)
    return any(_DECIMAL_COMMA.fullmatch(cell) and not _THOUSANDS.fullmatch(cell) for cell in with_commas)


def _why_not_a_number(cell: str) -> str:
    if normalise(cell) in _MISSING:
        return _IS_MISSING
    if re.fullmatch(r"[+-]?[\d.,]+", cell):
        return "is ambiguous; save numbers with one decimal sign, and no separator for thousands"
    return "is not a number; if the column holds text, list it in data.categories or data.ignore"
