"""`compare`."""

from pathlib import Path
from typing import Annotated

import typer

import tau_probe
from . import options as o
from .summaries import print_last_round
from .terminal import print_json, say


def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Folders made by scal.")],
    report: o.Report = None,
    as_json: o.Json = False,
) -> None:
    """Compare scal runs with each other."""
    rows = tau_probe.compare_runs(runs, report=report)
    if as_json:
        print_json(rows)
    else:
        print_last_round(rows)
    if report is not None:
        say(f"Wrote {report}.")
