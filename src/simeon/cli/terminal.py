"""Printing. Names and reasons may come from clients, so they are never read as markup."""

from collections.abc import Collection, Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

_UNLIMITED_WIDTH = 10_000  # columns

output = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
"""Standard output, for results."""
errors = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)
"""Standard error, for errors, warnings and progress."""


def plain(text: str) -> str:
    """Return the text with its control characters spelt out, so that they cannot drive the terminal."""
    return "".join(map(_escape, text))


def _escape(character: str) -> str:
    if character.isprintable():
        return character
    return ascii(character)[1:-1]  # without the quotes


def announce(line: str) -> None:
    """Print a line of news to standard error."""
    errors.print(plain(line))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], left: Collection[int] = (0,)) -> None:
    """Print a table to standard output. The columns numbered in `left` are aligned left, the rest right."""
    columns = [
        Column(plain(header), justify="left" if index in left else "right", overflow="fold")
        for index, header in enumerate(headers)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*map(plain, row))
    if output.is_terminal:
        output.print(table)
    else:
        # A file or a pipe has no width, and a line there should stay whole.
        Console(markup=False, emoji=False, highlight=False, width=_UNLIMITED_WIDTH).print(table)


def progress() -> Progress:
    """Return a progress display on standard error. Each of its tasks needs a `note` field."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=errors,
    )
