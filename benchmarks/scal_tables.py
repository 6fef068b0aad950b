"""SCAL runs beside Tables 1 and 2 of "Improving Robustness and Efficiency in Active Learning with
Contrastive Loss". The paper's figures are for a full ResNet-18 on CIFAR-10, with 10,000 labels.

Usage: python scal_tables.py RUN...
"""

import sys
from statistics import mean
from typing import NamedTuple

from common import row

from tau_probe import compare_runs
from tau_probe.report.curves import by_strategy_and_round, mean_and_spread


class Published(NamedTuple):
    query_time: float | str = "n/a"  # as a multiple of entropy's
    svhn_auroc: float | str = "n/a"
    shift_accuracy: float | str = "n/a"
    shift_ece: float | str = "n/a"


PUBLISHED = {
    "random": Published("n/a", 79.18, 65.65, 21.84),
    "entropy": Published(1.0, 86.41, 69.47, 20.09),
    "learning-loss": Published(1.803, 85.55, 68.67, 21.57),
    "coreset": Published(15.181, 84.85, 70.28, 19.04),
    "bald": Published(35.693, 86.53, 68.50, 13.73),
    "fre": Published(1.378, 92.95, 77.15, 8.35),
    "featuresim": Published(1.373, 93.69, 78.36, 9.24),
}


def strategy_of(title):
    """A run's title is its strategy, followed by the settings in which it differs from others."""
    return title.split(",")[0]


def published(title):
    return PUBLISHED.get(strategy_of(title), Published())


def query_times(runs):
    seconds = {}
    for title, rounds in runs.items():
        times = [record["query_seconds"] for records in rounds for record in records]
        if timed := [time for time in times if time is not None]:
            seconds[title] = mean(timed)
    entropy = next((s for title, s in seconds.items() if strategy_of(title) == "entropy"), None)
    print("\nTable 1: query time as a multiple of entropy's")
    row("strategy", "ours", "paper")
    for title in runs:
        ratio = seconds[title] / entropy if entropy and title in seconds else "n/a"
        row(title, ratio, str(published(title).query_time))


def robustness(runs, records):
    aurocs = sorted({name for record in records for name in record if name.startswith("auroc_")})
    ours = [*aurocs, "shift_accuracy", "shift_ece"]
    sources = sorted({record["shift_source"] for record in records if "shift_source" in record})
    print("\nTable 2: robustness after the last round, in %")
    print(f"Our shifted images: {', '.join(sources) or 'none'}. The paper's: CIFAR-10-C.")
    papers = Published._fields[1:]
    row("strategy", *(f"ours: {name}" for name in ours), *(f"paper: {name}" for name in papers))
    for title, rounds in runs.items():
        cells = [mean_and_spread(rounds[-1], name, 100, 2) for name in ours]
        row(title, *cells, *published(title)[1:])


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    records = compare_runs(sys.argv[1:])
    runs = by_strategy_and_round(records)
    query_times(runs)
    robustness(runs, records)
