"""CSV tables with a label column: one file, or a folder with one file a site.

Nothing is guessed. A cell that could mean two things is refused, with its line.
"""

import csv
import io
import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from simeon.errors import FileError, unknown
from simeon.limits import MAX_CATEGORIES, MAX_TABLE_BYTES
from simeon.tasks.classifiers.settings import Data, table_files
from simeon.tasks.classifiers.sources.examples import Examples, hold_out, short_hash
from simeon.types import Array

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?", "-"}
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def _key(text: str) -> str:
    """Names and labels match whatever their case, spacing, Unicode form or final full stop."""
    return " ".join(unicodedata.normalize("NFKC", text).split()).casefold().rstrip(".")


@dataclass(frozen=True)
class _Table:
    path: Path
    lines: list[int]
    columns: dict[str, tuple[str, ...]]

    @classmethod
    def read(cls, path: Path) -> "_Table":
        try:
            if path.stat().st_size > MAX_TABLE_BYTES:
                raise FileError(f"{path} is larger than the limit of {MAX_TABLE_BYTES:,} bytes: use an .npz")
            text = path.read_text(encoding="utf-8-sig")
            delimiter = max(",;\t|", key=text.lstrip()[:65_536].partition("\n")[0].count)
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
            rows = [(reader.line_num, row) for row in reader if any(map(str.strip, row))]
        except UnicodeDecodeError as error:
            raise FileError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from error
        except (OSError, csv.Error) as error:
            raise FileError(f"cannot read {path}: {error}") from error
        if len(rows) < 2:
            raise FileError(f"{path} needs a row of column names, and rows of data under it")
        (first, header), *body = rows
        width = max(i for i, name in enumerate(header) if name.strip()) + 1
        names = [_key(name) for name in header[:width]]
        for line, row in body:
            if len(row) < width or any(map(str.strip, row[width:])):
                raise FileError(
                    f"{path}, line {line}: it has {len(row)} cells, but line {first} names {width} columns"
                )
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            raise FileError(f"{path}: two columns are called {twice[0]!r}")
        columns = list(zip(names, zip(*(row[:width] for _, row in body), strict=True), strict=True))
        if unnamed := [
            i for i, (name, cells) in enumerate(columns, 1) if not name and any(map(str.strip, cells))
        ]:
            raise FileError(f"{path}: column {unnamed[0]} has no name; if it numbers the rows, remove it")
        return cls(path, [line for line, _ in body], {name: cells for name, cells in columns if name})

    def fault(self, row: int, column: str, problem: str) -> FileError:
        cell = self.columns[column][row]
        return FileError(f"{self.path}, line {self.lines[row]}, column {column!r}: {cell!r:.60} {problem}")

    def texts(self, column: str) -> list[str]:
        texts = list(map(_key, self.columns[column]))
        for row in (row for row, text in enumerate(texts) if text in _MISSING):
            raise self.fault(row, column, "is a missing value; fill it in, or remove the row")
        # 1, 1.0 and 1,0 are one label.
        return [re.sub(r"^(\d+)[.,]0$", r"\1", text) for text in texts]

    def numbers(self, columns: list[str]) -> Array:
        # A file has decimal commas if any of them cannot be separating thousands.
        commas = (cell.strip() for name in columns for cell in self.columns[name] if "," in cell)
        comma = any(_DECIMAL_COMMA.fullmatch(cell) and not _THOUSANDS.fullmatch(cell) for cell in commas)
        values = np.empty((len(self.lines), len(columns)))
        for i, name in enumerate(columns):
            cells = self.columns[name]
            if comma:  # a point is then in doubt, so make it fail
                cells = tuple(cell.replace(".", "?").replace(",", ".") for cell in cells)
            values[:, i] = list(map(_number, cells))
            for row in np.flatnonzero(~np.isfinite(values[:, i])).tolist():
                raise self.fault(row, name, _why(self.columns[name][row].strip()))
        return values


def _number(cell: str) -> float:
    try:
        return math.nan if "_" in cell else float(cell)
    except ValueError:
        return math.nan


def _why(cell: str) -> str:
    if _key(cell) in _MISSING:
        return "is a missing value; fill it in, or remove the row"
    if re.fullmatch(r"[+-]?[\d.,]+", cell):
        return "is ambiguous; save numbers with one decimal sign, and no separator for thousands"
    return "is not a number; if the column holds text, list it in data.categories or data.ignore"


def row_hashes(data: Data) -> Array:
    """A hash of all the cells of each row, so that it does not depend on which of them an app uses."""
    hashes = []
    for file in table_files(Path(data.path or "")):
        columns = _Table.read(file).columns
        for row in zip(*(columns[name] for name in sorted(columns)), strict=True):
            numbers = [_number(cell.replace(",", ".")) for cell in row]
            cells = [
                _key(cell) if math.isnan(number) else number
                for cell, number in zip(row, numbers, strict=True)
            ]
            hashes.append(short_hash(repr(cells).encode()))
    return np.array(hashes, np.uint64)


def tables(data: Data) -> Examples:
    path, label, site = Path(data.path or ""), _key(data.label or ""), _key(data.site or "")
    categories, ignored = sorted(set(map(_key, data.categories))), set(map(_key, data.ignore))
    found = [_Table.read(file) for file in table_files(path)]
    if not found:
        raise FileError(f"{path} has no .csv files")
    features = sorted(
        {name for table in found for name in table.columns} - {label, site, *categories, *ignored}
    )
    for name, table in product(filter(None, [label, site, *categories, *features]), found):
        if name not in table.columns:
            remedy = "; other sites have it, so add it or list it in data.ignore" * (name in features)
            raise FileError(f"{table.path}: {unknown('column', name, table.columns)}{remedy}")
    if not features + categories:
        raise FileError(f"{path} has no column to learn from")

    def texts(column: str) -> Array:
        return np.array([text for table in found for text in table.texts(column)])

    blocks = [np.vstack([table.numbers(features) for table in found])]
    for name in categories:
        kinds, numbered = np.unique(texts(name), return_inverse=True)
        if len(kinds) > MAX_CATEGORIES:
            raise FileError(
                f"{path}: column {name!r} has {len(kinds):,} categories; the limit is {MAX_CATEGORIES:,}"
            )
        blocks.append(np.eye(len(kinds))[numbered])
        features += [f"{name}={kind}" for kind in kinds]
    labels = texts(label)
    if all(text.isdecimal() and len(text) < 18 for text in np.unique(labels)):
        labels = labels.astype(int)  # so that 10 comes after 9
    sites = texts(site) if site else None
    if sites is None and path.is_dir():
        sites = np.repeat([table.path.stem for table in found], [len(table.lines) for table in found])
    test = np.zeros(len(labels), bool)
    for members in [slice(None)] if sites is None else (sites == name for name in np.unique(sites)):
        test[members] = hold_out(labels[members])
    return Examples(np.hstack(blocks), labels, test, sites, tuple(features))
