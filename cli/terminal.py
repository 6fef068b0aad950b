"""Messages and progress on stderr, results on stdout. Users' text is never read as markup."""

import io
import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

_LOG_EVERY_SECONDS = 30
_bars: list[progress.Progress] = []


def write_any_character() -> None:
    """Redirected output is UTF-8, not Windows' code page. A terminal keeps its own encoding."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def printable(text: str) -> str:
    """A file name may hold terminal escapes, or bytes that are not text."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str, style: str = "") -> None:
    console = _bars[0].console if _bars else Console(stderr=True)
    console.print(Text(printable(text), style), soft_wrap=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_header=any(header), pad_edge=False, show_edge=False)
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def say_counts(lead: str, counts: Mapping[str, int]) -> None:
    if counts:
        say(f"{lead}: " + ", ".join(f"{name} ({count:,})" for name, count in counts.items()) + ".")


@contextmanager
def show_progress(
    description: str, total: int | None, unit: str
) -> Iterator[Callable[[int], None]]:
    if not sys.stderr.isatty():
        yield _logger(description, total, unit)
        return
    if not _bars:
        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            _Rate(),
            progress.TimeRemainingColumn(),
        )
        _bars.append(progress.Progress(*columns, console=Console(stderr=True), transient=True))
        _bars[0].start()
    bars = _bars[0]
    task = bars.add_task(printable(description), total=total, unit=unit)
    try:
        yield lambda steps: bars.advance(task, steps)
    finally:
        bars.remove_task(task)
        if not bars.tasks:
            _bars.pop().stop()


class _Rate(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(f"{task.speed:,.1f} {task.fields['unit']}/s" if task.speed else "")


def _logger(description: str, total: int | None, unit: str) -> Callable[[int], None]:
    """Where stderr is a log, a line now and then stands in for the bar."""
    started = logged = time.monotonic()
    done = 0

    def advance(steps: int) -> None:
        nonlocal done, logged
        done += steps
        if done and (now := time.monotonic()) - logged > _LOG_EVERY_SECONDS:
            logged, rate = now, done / (now - started)
            left = f" of {total:,}, {(total - done) / rate / 60:.1f} min left" if total else ""
            say(f"{description}: {done:,} {unit}{left} ({rate:,.1f}/s)")

    return advance
