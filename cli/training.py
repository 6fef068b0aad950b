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

Count = Annotated[int | None, typer.Option(min=1, rich_help_panel=_PANEL)]


def _text(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=_PANEL)


def _training(
    calibration: o.Calibration = None,
    alpha: o.Alpha = 0.05,
    report: o.Report = None,
    root: o.Root = None,
    recipe: Annotated[str | None, _text("A name from `zoo`, or a TOML file.")] = None,
    objective: Annotated[
        str | None,
        _text("supcon, cross-entropy; for train also tau-simclr, tau-moco, simclr, moco."),
    ] = None,
    backbone: Annotated[str | None, _text("Start from this, not from scratch.")] = None,
    scorer: Annotated[str | None, _text("The probe's scorers, joined by commas.")] = None,
    epochs: Count = None,
    batch_size: Count = None,
    image_size: Count = None,
    settings: Annotated[
        list[str] | None, _text("Any other setting, as KEY=VALUE. Repeatable.", "--set")
    ] = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
) -> None:
    """The options that `train` and `scal` share."""


@o.shared(_training)
def train(
    data: Annotated[list[str], typer.Argument(metavar="DATA...", help="The images to train on.")],
    out: Annotated[Path, typer.Option(help="The probe folder to write.")] = Path("probe"),
    strict: o.Strict = False,
    seed: o.Seed = 0,
    **options: Any,
) -> None:
    """Train an encoder, and save it as a probe. Run it again to resume."""
    probe = tau_probe.train(data, out, strict=strict, seed=seed, **_with_settings(**options))
    if _leads():
        say_fitted(probe, out)


@o.shared(_training)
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
    strategy: Annotated[str | None, _text("Any of select's, learning-loss or bald.")] = None,
    rounds: Count = None,
    budget: Count = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**31, show_default="0")] = None,
    **options: Any,
) -> None:
    """Train, query, add labels and repeat. Run it again to continue."""
    options = _with_settings(strategy=strategy, rounds=rounds, budget=budget, **options)
    options |= {"oracle": oracle, "test": test, "ood": ood, "shift": shift, "format": format}
    runs = tau_probe.run_scal(pool, out, seeds=seeds, seed=seed, **options)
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
    from tau_probe.jobs.comparison import published_table

    rows = tau_probe.compare_runs(runs, report=report)
    if as_json:
        print_json(rows)
    else:
        _print_last_round(rows)
        header, published = published_table(rows)
        if published:
            print_table(header, published)
            say("The paper's are for a full ResNet-18 on CIFAR-10, with 10,000 labels.")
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


def _with_settings(settings: list[str] | None, **options: Any) -> dict[str, Any]:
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
