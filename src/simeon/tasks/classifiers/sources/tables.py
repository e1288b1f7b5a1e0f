"""Examples from CSV tables with a label column: one file, or a folder with one file a site."""

import math
from pathlib import Path

import numpy as np

from simeon.errors import FileError, unknown
from simeon.limits import MAX_CATEGORIES
from simeon.tasks.classifiers.settings import Data, table_files
from simeon.tasks.classifiers.sources.csv_file import CsvFile, normalise, parse_number
from simeon.tasks.classifiers.sources.examples import Examples, hold_out
from simeon.tasks.hashing import short_hash
from simeon.types import Array

_MOST_DIGITS = 17  # in a label that is read as a 64-bit number


def read_tables(settings: Data) -> Examples:
    """Read the rows, with a column for each number and for each category, and a fifth of each site held out.

    Raises a FileError that names the file, and any line and column, at fault.
    """
    path = Path(settings.path or "")
    tables = [CsvFile.read(file) for file in table_files(path)]
    if not tables:
        raise FileError(f"{path} has no .csv files")
    label_column = normalise(settings.label or "")
    site_column = normalise(settings.site or "")
    categorical = sorted({normalise(name) for name in settings.categories})
    ignored = {normalise(name) for name in settings.ignore}
    all_columns = {name for table in tables for name in table.columns}
    numeric = sorted(all_columns - {label_column, site_column, *categorical, *ignored})
    _check_columns(tables, [label_column, site_column, *categorical])
    _check_columns(tables, numeric, remedy="; other sites have it, so add it or list it in data.ignore")
    if not numeric and not categorical:
        raise FileError(f"{path} has no column to learn from")
    inputs, columns = _features(tables, numeric, categorical, path)
    labels = _labels(tables, label_column)
    sites = None
    if site_column:
        sites = _texts(tables, site_column)
    elif path.is_dir():
        sites = np.repeat([table.path.stem for table in tables], [len(table.lines) for table in tables])
    test = hold_out(len(labels)) if sites is None else _hold_out_by_site(sites)
    return Examples(inputs, labels, test, sites, columns)


def row_hashes(settings: Data) -> Array:
    """Return a hash of all the cells of each row, so that it does not depend on which of them an app uses."""
    hashes = []
    for file in table_files(Path(settings.path or "")):
        columns = CsvFile.read(file).columns
        for row in zip(*(columns[name] for name in sorted(columns)), strict=True):
            values = [_cell_value(cell) for cell in row]
            hashes.append(short_hash(repr(values).encode()))
    return np.array(hashes, np.uint64)


def _cell_value(cell: str) -> float | str:
    number = parse_number(cell.replace(",", "."))
    return normalise(cell) if math.isnan(number) else number


def _check_columns(tables: list[CsvFile], names: list[str], remedy: str = "") -> None:
    for name in names:
        for table in tables:
            if name and name not in table.columns:
                raise FileError(f"{table.path}: {unknown('column', name, table.columns)}{remedy}")


def _texts(tables: list[CsvFile], column: str) -> Array:
    return np.array([text for table in tables for text in table.texts(column)])


def _features(
    tables: list[CsvFile], numeric: list[str], categorical: list[str], path: Path
) -> tuple[Array, tuple[str, ...]]:
    """Return the inputs and their columns' names: the numbers, and then each category one-hot."""
    blocks = [np.vstack([table.numbers(numeric) for table in tables])]
    columns = list(numeric)
    for name in categorical:
        categories, row_categories = np.unique(_texts(tables, name), return_inverse=True)
        if len(categories) > MAX_CATEGORIES:
            raise FileError(
                f"{path}: column {name!r} has {len(categories):,} categories; the limit is {MAX_CATEGORIES:,}"
            )
        blocks.append(np.eye(len(categories))[row_categories])
        columns += [f"{name}={category}" for category in categories]
    return np.hstack(blocks), tuple(columns)


def _labels(tables: list[CsvFile], column: str) -> Array:
    labels = _texts(tables, column)
    if all(label.isdecimal() and len(label) <= _MOST_DIGITS for label in np.unique(labels)):
        return labels.astype(int)  # so that 10 comes after 9
    return labels


def _hold_out_by_site(sites: Array) -> Array:
    test = np.zeros(len(sites), bool)
    for name in np.unique(sites):
        rows = np.flatnonzero(sites == name)
        test[rows] = hold_out(len(rows))
    return test
