"""`simulate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tau_probe
from . import options as o
from .terminal import print_table, say


@o.shared(o.choosing, o.loading)
def simulate(
    data: Annotated[str, typer.Argument(help="Labelled images, which stand in for the pool.")],
    test: Annotated[str, typer.Option(metavar="DATA", help="Other labelled images to test on.")],
    budget: Annotated[int, typer.Option(min=1, help="Labels a round.")],
    rounds: Annotated[int, typer.Option(min=1)],
    strategy: Annotated[
        str, typer.Option(metavar="A,B", help="The strategies to compare with random.")
    ] = "auto",
    seeds: Annotated[int, typer.Option(min=1, help="How many times to repeat.")] = 3,
    out: Annotated[Path, typer.Option(help="The table of rounds.")] = Path("simulation.csv"),
    report: Annotated[
        Path | None, typer.Option(help="The curves.", show_default="--out, as .html")
    ] = None,
    **options: Any,
) -> None:
    """Compare strategies with random picks, on images whose labels you have."""
    from tau_probe.report.curves import SIMULATED, last_round_table

    report = report or out.with_suffix(".html")
    rows = tau_probe.simulate(
        data,
        test,
        budget=budget,
        rounds=rounds,
        strategy=strategy,
        seeds=seeds,
        out=out,
        report=report,
        **options,
    )
    print_table(*last_round_table(rows, SIMULATED))
    say(f"Wrote {out} and {report}.")
