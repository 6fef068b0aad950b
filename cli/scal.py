"""`scal`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import tau_probe
from . import options as o
from .recipe_options import Count, is_first_process, recipe_option, training, with_settings
from .summaries import print_last_round
from .terminal import say


@o.shared(training)
def scal(
    pool: o.Pool,
    oracle: Annotated[
        bool, typer.Option("--oracle", help="Let the pool's own labels answer the queries.")
    ] = False,
    test: Annotated[
        str | None, typer.Option(metavar="DATA", help="Labelled images to measure each round on.")
    ] = None,
    ood: o.Ood = None,
    shift: Annotated[
        str | None,
        typer.Option(help="generated, none, the CIFAR-10-C folder, or labelled shifted images."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The run's folder.")] = Path("run"),
    seeds: Annotated[int, typer.Option(min=1, help="Repeat the run with this many seeds.")] = 1,
    format: o.Format = "csv",
    strategy: Annotated[
        str | None, recipe_option("Any of select's, learning-loss or bald.")
    ] = None,
    rounds: Count = None,
    budget: Count = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**31, show_default="0")] = None,
    **options: Any,
) -> None:
    """Train, query, add labels and repeat. Run it again to continue."""
    options = with_settings(strategy=strategy, rounds=rounds, budget=budget, **options)
    options |= {"oracle": oracle, "test": test, "ood": ood, "shift": shift, "format": format}
    runs = tau_probe.run_scal(pool, out, seeds=seeds, seed=seed, **options)
    if not is_first_process():
        return
    if runs[0].rounds:
        print_last_round(tau_probe.compare_runs([run.folder for run in runs]))
        say(f"The latest probe is {runs[-1].folder / 'probe'}.")
    if (table := runs[0].waiting) is not None:
        merge = shlex.join(
            ["tau-probe", "labels", "EXPORT", "--pool", pool[0], "--out", str(table)]
        )
        say(f"Fill in the label column of {table}, or run `{merge}`. Then run this command again.")
