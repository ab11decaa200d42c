"""Results go to standard output, and all else to standard error. Names from a model stay text on both."""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import click
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from ..driver import api
from .process import notify, printable

_WIDTH_OFF_SCREEN = 160
_SECONDS_BETWEEN_LINES = 3


def say(text: str) -> None:
    click.echo(printable(text))


def say_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2))


def say_table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A title that starts with ">" heads a column of numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for title in titles:
        is_number = title.startswith(">")
        table.add_column(
            title.lstrip(">"), justify="right" if is_number else "left", overflow="fold", no_wrap=is_number
        )
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _WIDTH_OFF_SCREEN)
    with console.capture() as capture:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def size(count: int) -> str:
    return f"{count / (1 << 10):.1f} KiB" if count < 1 << 20 else f"{count / (1 << 20):.1f} MiB"


@contextmanager
def progress_bar() -> Iterator[api.Progress]:
    """On a terminal, a bar that is gone afterwards. In a log, a line now and then."""
    if not sys.stderr.isatty():
        yield _log_lines()
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=1)
        # One more than the total, since a bar that is full stops its clock.
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total + 1)


def _log_lines() -> api.Progress:
    last = time.monotonic()

    def report(stage: str, done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            notify(f"{stage}: {done} of {total}" if total > 1 else stage)

    return report
