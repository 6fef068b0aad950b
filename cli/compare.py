"""`compare`."""

from pathlib import Path
from typing import Annotated

import typer

import tau_probe
from . import options as o
from .summaries import print_last_round
from .terminal import print_json, print_table, say


def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Folders made by scal.")],
    report: o.Report = None,
    as_json: o.Json = False,
) -> None:
    """Compare scal runs with each other, and with the paper."""
    from tau_probe.jobs.compare import published_table

    rows = tau_probe.compare_runs(runs, report=report)
    if as_json:
        print_json(rows)
    else:
        print_last_round(rows)
        header, published = published_table(rows)
        if published:
            print_table(header, published)
            say("The paper's are for a full ResNet-18 on CIFAR-10, with 10,000 labels.")
    if report is not None:
        say(f"Wrote {report}.")
