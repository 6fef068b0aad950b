"""Comparing runs: one row for each round, and a report beside the paper's tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tau_probe.core.errors import require
from tau_probe.core.files import PathLike, check_report_output
from tau_probe.report.curves import (
    Rows,
    Shown,
    by_strategy_and_round,
    curve_plots,
    grouped,
    last_round_table,
    mean_and_spread,
)
from tau_probe.report.page import Block, Page
from tau_probe.training.scal.run_folder import Run, is_run, read_map, read_run

PAPER = "Improving Robustness and Efficiency in Active Learning with Contrastive Loss"
# Query time over entropy's (Table 1); SVHN AUROC, and accuracy and ECE under shift (Table 2).
_PUBLISHED = {
    "random": (None, 79.18, 65.65, 21.84),
    "entropy": (1.0, 86.41, 69.47, 20.09),
    "learning-loss": (1.803, 85.55, 68.67, 21.57),
    "coreset": (15.181, 84.85, 70.28, 19.04),
    "bald": (35.693, 86.53, 68.50, 13.73),
    "fre": (1.378, 92.95, 77.15, 8.35),
    "featuresim": (1.373, 93.69, 78.36, 9.24),
}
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
_MAX_MAPS = 12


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
    names = dict.fromkeys(name for row in rows for name, v in row.items() if v is not None)
    ood = {name: (f"AUROC {name[6:]}", 100, 1) for name in names if name.startswith("auroc_")}
    return {name: form for name, form in _SHOWN.items() if name in names} | ood


def published_table(rows: Rows) -> tuple[list[str], list[list[object]]]:
    """The paper's figures for the strategies of these rows. Empty if it has none of them."""
    names = dict.fromkeys(row["strategy"].split(",")[0] for row in rows)
    header = ["published", "query time", "AUROC SVHN", "shift accuracy %", "shift ECE %"]
    known = [name for name in names if name in _PUBLISHED]
    return header, [[name, *(value or "n/a" for value in _PUBLISHED[name])] for name in known]


def _runs_in(folder: Path) -> list[Path]:
    found = [folder] if is_run(folder) else sorted(filter(is_run, folder.glob("*")))
    require(found, f"There is no run in {folder}. Make one with `tau-probe scal`.")
    return found


def _title(run: Run, runs: list[Run]) -> str:
    differing = [
        str(value) if name == "objective" else f"{name} {value}"
        for name, value in run.recipe.items()
        if name not in ("about", "strategy", "rounds", "compile")
        if not (name == "dropout" and any(r.recipe["strategy"] == "bald" for r in runs))
        if any(other.recipe.get(name, value) != value for other in runs)
    ]
    return ", ".join([run.recipe["strategy"], *differing])


def _write_report(path: PathLike, runs: list[Run], rows: Rows) -> None:
    from tau_probe.report import plots

    shown = shown_columns(rows)
    header, table = last_round_table(rows, shown)
    sources = sorted({row["shift_source"] for row in rows if "shift_source" in row})
    about_shift = f"Shifted images: {', '.join(sources) or 'none'}." + (
        " Generated shifts are harsher than CIFAR-10-C, and are not comparable with it."
        * ("generated" in sources)
    )
    maps = [
        plots.feature_map(*drawn, "picked", f"{title}: the last query (t-SNE)")
        for title, run in list({_title(run, runs): run for run in runs}.items())[:_MAX_MAPS]
        if (drawn := read_map(run))
    ]
    blocks = [
        Block("After the last round", about_shift, header=header, rows=table),
        Block("By round", plots=curve_plots(rows, shown)),
        Block("By shift severity", about_shift, plots=_severity_plots(rows)),
        Block("Picks", plots=maps),
        *_beside_the_paper(rows, shown, about_shift),
    ]
    filled = [block for block in blocks if block.rows or block.plots]
    subtitle = "Means over seeds, with one standard deviation."
    Page("Active learning runs", subtitle, blocks=filled).write(path)


def _severity_plots(rows: Rows) -> list[bytes]:
    from tau_probe.report import plots

    cases = {
        title: grouped(found, lambda case: case["severity"])
        for title, rounds in by_strategy_and_round(rows).items()
        if (found := [case for row in rounds[-1] for case in row.get("shifts", [])])
    }
    return [
        plots.boxes(
            f"{_SHOWN[name][0]} across shift types",
            "severity",
            {
                title: {s: [_SHOWN[name][1] * c[name] for c in each] for s, each in found.items()}
                for title, found in cases.items()
            },
        )
        for name in ("accuracy", "ece", "nll")
        if cases
    ]


def _beside_the_paper(rows: Rows, shown: Shown, about_shift: str) -> list[Block]:
    timed = grouped([r for r in rows if r["query_seconds"] is not None], lambda r: r["strategy"])
    seconds = {title: np.mean([r["query_seconds"] for r in own]) for title, own in timed.items()}
    entropy = next((s for title, s in seconds.items() if title.split(",")[0] == "entropy"), None)
    ours = [name for name in shown if name.startswith("auroc_")] + ["shift_accuracy", "shift_ece"]
    times: list[list[Any]] = []
    robustness: list[list[Any]] = []
    for title, rounds in by_strategy_and_round(rows).items():
        paper = [value or "n/a" for value in _PUBLISHED.get(title.split(",")[0], [None] * 4)]
        ratio = f"{seconds[title] / entropy:.2f}" if entropy and title in seconds else "n/a"
        times.append([title, ratio, paper[0]])
        robustness.append(
            [title, *(mean_and_spread(rounds[-1], c, 100, 2) for c in ours), *paper[1:]]
        )
    note = f"From “{PAPER}”: a full ResNet-18 on CIFAR-10, with 10,000 labels. "
    titles = [f"ours: {(_SHOWN | dict(shown))[name][0]}" for name in ours]
    published = ["paper: AUROC SVHN", "paper: shift accuracy %", "paper: shift ECE %"]
    return [
        Block("Table 1: query time over entropy's", note, header=["", "ours", "paper"], rows=times),
        Block(
            "Table 2: robustness",
            note + about_shift,
            header=["", *titles, *published],
            rows=robustness,
        ),
    ]
