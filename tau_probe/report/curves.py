"""Learning curves: rows with a strategy, seed and round, as tables and plots."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tau_probe.core.files import PathLike
from .page import Block, Page
from .tables import Table

Rows = list[dict[str, Any]]
# A column's title, and the factor and decimals that it is shown with.
SIMULATED = {
    "accuracy": ("accuracy %", 100, 1),
    "ece": ("ECE %", 100, 1),
    "sampling_bias": ("sampling bias", 1, 3),
    "query_seconds": ("query seconds", 1, 2),
    "labels_saved": ("labels saved", 1, 0),
}
Shown = Mapping[str, tuple[str, int, int]]


def grouped(rows: Rows, key: Callable[[dict[str, Any]], Any]) -> dict[Any, Rows]:
    groups: dict[Any, Rows] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def by_strategy_and_round(rows: Rows) -> dict[str, list[Rows]]:
    return {
        name: list(grouped(own, lambda row: row["round"]).values())
        for name, own in grouped(rows, lambda row: row["strategy"]).items()
    }


def mean_and_spread(rows: Rows, column: str, factor: int, decimals: int) -> str:
    values = [row.get(column) for row in rows]
    if None in values:
        return "n/a"
    scaled = factor * np.array(values)
    spread = f" ± {scaled.std():.{decimals}f}" if len(values) > 1 else ""
    return f"{scaled.mean():.{decimals}f}{spread}"


def last_round_table(rows: Rows, shown: Shown) -> Table:
    header = ["strategy", "seeds", "labels", *(title for title, _, _ in shown.values())]
    table = []
    for name, rounds in by_strategy_and_round(rows).items():
        last = rounds[-1]
        figures = [
            mean_and_spread(last, column, factor, decimals)
            for column, (_, factor, decimals) in shown.items()
        ]
        table.append([name, str(len(last)), f"{last[0]['labels']:,}", *figures])
    return header, table


def curve_plots(rows: Rows, shown: Shown) -> list[bytes]:
    from . import plots

    charts = []
    for column, (title, factor, _) in shown.items():
        series = {}
        for name, rounds in by_strategy_and_round(rows).items():
            whole = [each for each in rounds if all(row.get(column) is not None for row in each)]
            if whole:
                values = [factor * np.array([row[column] for row in each]) for each in whole]
                series[name] = ([each[0]["labels"] for each in whole], values)
        if series:
            charts.append(plots.curves(title, "labels", series))
    return charts


def write_simulation_report(path: PathLike, rows: Rows) -> None:
    header, table = last_round_table(rows, SIMULATED)
    note = "Labels saved: how much sooner a strategy reaches random's accuracy; n/a if never."
    blocks = [
        Block("After the last round", note, header=header, rows=table),
        Block("By round", plots=curve_plots(rows, SIMULATED)),
    ]
    subtitle = "Means over seeds, with one standard deviation."
    Page("Simulated active learning", subtitle, blocks=blocks).write(path)
