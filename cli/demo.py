"""`demo`."""

import shlex
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from . import options as o
from .terminal import print_table, say

_KINDS = {"known": "digits 0-5, as fitted", "new": "digits 6 and 7, held out", "photo": "photos"}


def demo(
    context: typer.Context,
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", show_default="demo, or demo-inspect")
    ] = None,
    backbone: o.Backbone = None,
    inspect: Annotated[
        bool, typer.Option("--inspect", help="Find and map faults on drawn circuit boards instead.")
    ] = False,
) -> None:
    """Run the whole job on a few hundred real images."""
    from tau_probe.data.tables.reader import read_table
    from tau_probe.jobs.demo_boards import FAULTS, write_inspection_demo
    from tau_probe.jobs.demo_digits import write_demo

    folder = folder or Path("demo-inspect" if inspect else "demo")
    probe, scores, report = (str(folder / name) for name in ("probe", "scores.csv", "report.html"))
    fitting, scoring = ["--backbone", backbone] if backbone else [], []
    if inspect:
        write_inspection_demo(folder)
        train, pool = str(folder / "boards/train/good"), str(folder / "boards/test")
        say(f"Drew good circuit boards in {train}, and more, some with a fault, in {pool}.")
        kinds = {kind: kind.replace("-", " ") for kind in ("good", *FAULTS)}
        fitting, scoring = ["--inspect", *fitting], ["--maps", str(folder / "maps")]
    else:
        write_demo(folder)
        train, pool, kinds = str(folder / "train"), str(folder / "pool"), _KINDS
        say(f"Wrote handwritten digits 0-5 to {train}, and a pool with some surprises to {pool}.")
    for arguments in (
        ["fit", train, "--out", probe, *fitting],
        ["score", pool, "--probe", probe, "--out", scores, "--report", report, *scoring],
    ):
        say(f"\n$ {shlex.join(['tau-probe', *arguments])}", "bold")
        context.find_root().command.main(arguments, "tau-probe", standalone_mode=False)
    found = Counter(
        (kind, row["is_ood"])
        for _, row in read_table(scores)
        for kind in kinds
        if Path(row["path"]).name.startswith(f"{kind}-")
    )
    print()
    print_table(
        ["in the pool", "images", "flagged"],
        [
            (text, found[kind, "true"] + found[kind, "false"], found[kind, "true"])
            for kind, text in kinds.items()
        ],
    )
    say(f"\nOpen {report} to see them.")
