"""`diagnose`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tau_probe
from . import options as o
from .terminal import print_json, say, say_counts


@o.shared(o.loading)
def diagnose(
    pool: o.Pool,
    probe: o.ProbeFolder = Path("probe"),
    out: Annotated[Path, typer.Option(help="A .csv, .tsv, .parquet or .jsonl table.")] = Path(
        "diagnosis.csv"
    ),
    report: o.Report = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
    alpha: Annotated[
        float | None, typer.Option(callback=o.fraction, help="Flag at this alpha, not the probe's.")
    ] = None,
    strict: o.Strict = False,
    root: o.Root = None,
    fps: o.Fps = None,
    **options: Any,
) -> None:
    """Say what is new in a pool, and what has only changed its look."""
    loaded = tau_probe.Probe.load(probe, alpha=alpha, **options)
    found = tau_probe.diagnose(loaded, pool, out, report=report, strict=strict, root=root, fps=fps)
    unreadable = found.counts()["unreadable"]
    say(f"Diagnosed {len(found) - unreadable:,} images into {out}.")
    if unreadable:
        say(f"{unreadable:,} more could not be read; the reasons are in {out}.", "yellow")
    say_counts("Passed over", found.passed_over)
    if report is not None:
        say(f"Wrote {report}.")
    if as_json:
        print_json(found.summary())
    else:
        say("\n".join(found.lines()))
