"""`eval`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tau_probe
from tau_probe.jobs.report.tables import classification_table, detection_table
from . import options as o
from .terminal import print_json, print_table, say


@o.shared(o.loading)
def evaluate(
    known: Annotated[
        str, typer.Option("--id", metavar="DATA", help="Known images that were not fitted.")
    ],
    ood: o.Ood = None,
    shift: Annotated[
        list[str] | None,
        typer.Option(metavar="DATA", help="Known classes under a shift. Repeatable."),
    ] = None,
    probe: o.ProbeFolder = Path("probe"),
    as_json: o.Json = False,
    report: o.Report = None,
    root: o.Root = None,
    seed: o.Seed = 0,
    **options: Any,
) -> None:
    """Measure detection and calibration on your own images."""
    loaded = tau_probe.Probe.load(probe, **options)
    result = tau_probe.evaluate(
        loaded, known, ood, shift=shift, report=report, root=root, seed=seed
    )
    if as_json:
        print_json(result)
    else:
        for header, rows in (detection_table(result), classification_table(result)):
            if rows:
                print_table(header, rows)
                print()
        say(f"All in percent but NLL and Brier. Images are flagged at alpha {loaded.alpha:g}.")
    if report is not None:
        say(f"Wrote {report}.")
