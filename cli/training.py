"""`train`, `scal` and `compare`."""

import os
import shlex
import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

import tau_probe

from . import options as o
from .fitting import say_fitted
from .terminal import print_json, print_table, say

_PANEL = "Recipe"

RecipeName = Annotated[
    str | None,
    typer.Option("--recipe", help="A name from `zoo`, or a TOML file.", rich_help_panel=_PANEL),
]
Objective = Annotated[
    str | None,
    typer.Option(
        help="supcon, cross-entropy; for train also tau-simclr, tau-moco, simclr, moco.",
        rich_help_panel=_PANEL,
    ),
]
Pretrained = Annotated[
    str | None,
    typer.Option("--backbone", help="Start from this, not from scratch.", rich_help_panel=_PANEL),
]
Scorer = Annotated[
    str | None, typer.Option(help="The probe's scorers, joined by commas.", rich_help_panel=_PANEL)
]
Count = Annotated[int | None, typer.Option(min=1, rich_help_panel=_PANEL)]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Any other setting. Repeatable.", rich_help_panel=_PANEL
    ),
]


def train(
    data: Annotated[list[str], typer.Argument(metavar="DATA...", help="The images to train on.")],
    out: Annotated[Path, typer.Option(help="The probe folder to write.")] = Path("probe"),
    calibration: o.Calibration = None,
    alpha: o.Alpha = 0.05,
    report: o.Report = None,
    strict: o.Strict = False,
    root: o.Root = None,
    recipe: RecipeName = None,
    objective: Objective = None,
    backbone: Pretrained = None,
    scorer: Scorer = None,
    epochs: Count = None,
    batch_size: Count = None,
    image_size: Count = None,
    settings: Settings = None,
    device: o.Device = "auto",
    precision: o.Precision = o.PrecisionName.auto,
    seed: o.Seed = 0,
) -> None:
    """Train an encoder, and save it as a probe. Run it again to resume."""
    named = {"objective": objective, "backbone": backbone, "scorer": scorer}
    sizes = {"epochs": epochs, "batch_size": batch_size, "image_size": image_size}
    probe = tau_probe.train(
        data,
        out,
        recipe=recipe,
        calibration=calibration,
        alpha=alpha,
        report=report,
        root=root,
        strict=strict,
        seed=seed,
        device=device,
        precision=precision.value,
        **_overrides(settings, named | sizes),
    )
    if _leads():
        say_fitted(probe, out)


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
    format: o.Format = o.FormatName.csv,
    calibration: o.Calibration = None,
    alpha: o.Alpha = 0.05,
    report: o.Report = None,
    root: o.Root = None,
    recipe: RecipeName = None,
    strategy: Annotated[
        str | None,
        typer.Option(help="Any of select's, learning-loss or bald.", rich_help_panel=_PANEL),
    ] = None,
    rounds: Count = None,
    budget: Count = None,
    objective: Objective = None,
    backbone: Pretrained = None,
    scorer: Scorer = None,
    epochs: Count = None,
    batch_size: Count = None,
    image_size: Count = None,
    settings: Settings = None,
    device: o.Device = "auto",
    precision: o.Precision = o.PrecisionName.auto,
    seed: Annotated[int | None, typer.Option(min=0, max=2**31, show_default="0")] = None,
) -> None:
    """Train, query, add labels and repeat. Run it again to continue."""
    named = {"strategy": strategy, "objective": objective, "backbone": backbone, "scorer": scorer}
    sizes = {"epochs": epochs, "batch_size": batch_size, "image_size": image_size}
    runs = tau_probe.run_scal(
        pool,
        out,
        recipe=recipe,
        oracle=oracle,
        test=test,
        ood=ood,
        shift=shift,
        calibration=calibration,
        seeds=seeds,
        seed=seed,
        alpha=alpha,
        format=format.value,
        report=report,
        root=root,
        device=device,
        precision=precision.value,
        **_overrides(settings, named | sizes | {"rounds": rounds, "budget": budget}),
    )
    if not _leads():
        return
    if runs[0].rounds:
        _print_last_round(tau_probe.compare_runs([run.folder for run in runs]))
        say(f"The latest probe is {runs[-1].folder / 'probe'}.")
    if (table := runs[0].waiting) is not None:
        merge = shlex.join(
            ["tau-probe", "labels", "EXPORT", "--pool", pool[0], "--out", str(table)]
        )
        say(f"Fill in the label column of {table}, or run `{merge}`. Then run this command again.")


def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Folders made by scal.")],
    report: o.Report = None,
    as_json: o.Json = False,
) -> None:
    """Compare scal runs with each other, and with the paper."""
    rows = tau_probe.compare_runs(runs, report=report)
    if as_json:
        print_json(rows)
    else:
        _print_last_round(rows)
    if report is not None:
        say(f"Wrote {report}.")


def _print_last_round(rows: list[dict[str, Any]]) -> None:
    from tau_probe.jobs.comparison import shown_columns
    from tau_probe.jobs.report.rounds import last_round_table

    print_table(*last_round_table(rows, shown_columns(rows)))
    if sources := sorted({row["shift_source"] for row in rows if "shift_source" in row}):
        say(f"Shifted images: {', '.join(sources)}.")


def _leads() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _overrides(settings: list[str] | None, options: dict[str, Any]) -> dict[str, Any]:
    from tau_probe.training.recipe import check_names

    values = {}
    for setting in settings or []:
        key, equals, text = setting.partition("=")
        if not equals:
            raise typer.BadParameter(f"--set takes KEY=VALUE, not {setting!r}.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text  # A shell has already taken the quotes off a string.
        values[key.strip().replace("-", "_")] = value
    check_names(values)
    return values | {name: value for name, value in options.items() if value is not None}
