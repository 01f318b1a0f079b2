"""What commands print. Results go to stdout; progress, errors and users' own prints to stderr."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

UNBOUNDED = 10_000  # columns: a pipe has no edge to wrap at


def working() -> AbstractContextManager[object]:
    """Keeps stdout clean while a user's code runs."""
    return redirect_stdout(sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], words: int = 1) -> None:
    """Columns after the first few `words` hold numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, title in enumerate(header):
        table.add_column(title, justify="left" if number < words else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=None if sys.stdout.isatty() else UNBOUNDED).print(table)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """It is drawn only when updated, so that no thread of ours runs beside a timing."""
    name = TextColumn("{task.description}", markup=False)
    note = TextColumn("{task.fields[note]}", markup=False)
    columns = name, BarColumn(), TimeElapsedColumn(), note
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as bar:
        yield bar
