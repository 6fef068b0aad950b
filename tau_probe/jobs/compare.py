"""Comparing runs: one row for each round, and a report of their curves."""

from collections.abc import Sequence
from pathlib import Path

from tau_probe.core.errors import require
from tau_probe.core.files import PathLike, check_report_output
from tau_probe.report.curves import (
    Rows,
    Shown,
    by_strategy_and_round,
    curve_plots,
    grouped,
    last_round_table,
)
from tau_probe.report.page import Block, Page
from tau_probe.training.scal.run_folder import Run, is_run, read_map, read_run
from tau_probe.training.scal.shifts import MIXED

# For each column of a round: its title, the factor that it is shown at, and its decimals.
_SHOWN = {
    "accuracy": ("accuracy %", 100, 1),
    "ece": ("ECE %", 100, 1),
    "nll": ("NLL", 1, 2),
    "brier": ("Brier", 1, 3),
    "sampling_bias": ("sampling bias", 1, 3),
    "query_seconds": ("query seconds", 1, 2),
    "shift_accuracy": ("shift accuracy %", 100, 1),
    "shift_ece": ("shift ECE %", 100, 1),
    "shift_nll": ("shift NLL", 1, 2),
}
_MAX_MAPS = 12  # a bound on the size of the page
_NOT_IN_TITLES = ("about", "strategy", "rounds", "compile")  # of the recipe's settings


def compare_runs(folders: Sequence[PathLike], *, report: PathLike | None = None) -> Rows:
    """A folder is a run, or holds runs. Runs that differ only in seed share a `strategy`.

    Args:
        folders: Made by `run_scal`.
        report: An HTML file to write.

    Returns:
        A dict for each round of each run.

    Examples:
        >>> _ = run_scal("train/", oracle=True, rounds=1, budget=12, width=4, epochs=1)
        >>> compare_runs(["run"])[0]["labels"]
        12
    """
    check_report_output(report)
    runs = [read_run(found) for folder in folders for found in _runs_in(Path(folder))]
    rows = [
        {
            "strategy": _title(run, runs),
            "seed": run.seed,
            **{name: value for name, value in record.items() if name != "auroc"},
            **{f"auroc_{name}": value for name, value in record.get("auroc", {}).items()},
        }
        for run in runs
        for record in run.rounds
    ]
    require(rows, "No round has finished yet, so there is nothing to compare.")
    if report is not None:
        _write_report(report, runs, rows)
    return rows


def shown_columns(rows: Rows) -> Shown:
    """The columns that have a value in some row, with how each is shown."""
    filled = dict.fromkeys(name for row in rows for name, v in row.items() if v is not None)
    shown = {name: form for name, form in _SHOWN.items() if name in filled}
    for name in filled:
        if name.startswith("auroc_"):
            shown[name] = (f"AUROC {name.removeprefix('auroc_')}", 100, 1)
    return shown


def _runs_in(folder: Path) -> list[Path]:
    found = [folder] if is_run(folder) else sorted(filter(is_run, folder.glob("*")))
    require(found, f"There is no run in {folder}. Make one with `tau-probe scal`.")
    return found


def _title(run: Run, runs: list[Run]) -> str:
    """The run's strategy, then each setting in which it differs from another of the runs."""
    ignored = set(_NOT_IN_TITLES)
    if any(other.recipe["strategy"] == "bald" for other in runs):
        ignored.add("dropout")  # `bald` switches it on, so the strategy's name says it.
    parts = [run.recipe["strategy"]]
    for name, value in run.recipe.items():
        differs = any(other.recipe.get(name, value) != value for other in runs)
        if differs and name not in ignored:
            parts.append(str(value) if name == "objective" else f"{name} {value}")
    return ", ".join(parts)


def _write_report(path: PathLike, runs: list[Run], rows: Rows) -> None:
    from tau_probe.report import plots

    shown = shown_columns(rows)
    header, table = last_round_table(rows, shown)
    sources = sorted({row["shift_source"] for row in rows if "shift_source" in row})
    about_shift = f"Shifted images: {', '.join(sources) or 'none'}."
    if "generated" in sources:
        about_shift += " Generated shifts are not comparable with CIFAR-10-C."
    last_run_by_title = {_title(run, runs): run for run in runs}
    maps = [
        plots.feature_map(*drawn, "picked", f"{title}: the last query (t-SNE)")
        for title, run in list(last_run_by_title.items())[:_MAX_MAPS]
        if (drawn := read_map(run))
    ]
    blocks = [
        Block("After the last round", about_shift, header=header, rows=table),
        Block("By round", plots=curve_plots(rows, shown)),
        Block("By shift severity", about_shift, plots=_severity_plots(rows)),
        Block("Picks", plots=maps),
    ]
    filled = [block for block in blocks if block.rows or block.plots]
    subtitle = "Means over seeds, with one standard deviation."
    Page("Active learning runs", subtitle, blocks=filled).write(path)


def _severity_plots(rows: Rows) -> list[bytes]:
    from tau_probe.report import plots

    by_severity = {}
    for title, rounds in by_strategy_and_round(rows).items():
        cases = [case for row in rounds[-1] for case in row.get("shifts", [])]
        if cases := [case for case in cases if case["type"] != MIXED]:
            by_severity[title] = grouped(cases, lambda case: case["severity"])
    if not by_severity:
        return []
    drawn = []
    for name in ("accuracy", "ece", "nll"):
        label, factor, _ = _SHOWN[name]
        values = {
            title: {level: [factor * c[name] for c in cases] for level, cases in levels.items()}
            for title, levels in by_severity.items()
        }
        drawn.append(plots.boxes(f"{label} across shift types", "severity", values))
    return drawn
