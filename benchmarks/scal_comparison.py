"""The comparison of "Improving Robustness and Efficiency in Active Learning with Contrastive Loss",
with heads on a frozen backbone, at a twentieth of its size. Run it again to resume.

It prints the tables of docs/benchmarks/training.md, and draws OUT/curves.png.
"""

import argparse
import copy
import csv
import functools
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from common import row
from matplotlib.figure import Figure
from PIL import Image
from scipy import stats

from tau_probe import compare_runs
from tau_probe.detect.evaluation import classification_metrics
from tau_probe.jobs.scal import plan_run
from tau_probe.jobs.train import load_images
from tau_probe.report.curves import grouped
from tau_probe.runtime.settings import Runtime
from tau_probe.training.recipe import recipe_of, resolve
from tau_probe.training.scal.assessment import Assessment
from tau_probe.training.scal.pool import Pool
from tau_probe.training.scal.rounds import Rounds
from tau_probe.training.scal.run_folder import is_run, locked, write_run
from tau_probe.training.trainer import Trainer
from tau_probe_cli.main import tune_process

SCAL = ("featuresim", "fre")
BASELINES = ("random", "entropy", "coreset", "learning-loss", "bald")
STRATEGIES = (*SCAL, *BASELINES, "auto")
# The same for every method. As in the paper, every label trains and none calibrates.
SETTINGS = {"head_width": 128, "min_steps": 60, "views": 1, "withhold": 0.0}


class Task(NamedTuple):
    pool: tuple[str, slice]  # a folder of classes, and which files of each
    test: tuple[str, slice]
    scaling: tuple[str, slice]  # other labelled images, for the temperature-scaled columns
    settings: dict


CIFAR = ("cifar/pool", slice(250)), ("cifar/test", slice(None)), ("cifar/train", slice(20))
CELLS = [("classes/blood_cells", files) for files in (slice(60), slice(70, None), slice(60, 70))]
TASKS = {
    "cifar": Task(*CIFAR, {"budget": 50, "subset": 500}),
    "cifar-long-tailed": Task(*CIFAR, {"budget": 25, "subset": 400, "imbalance": 50.0}),
    "blood_cells": Task(*CELLS, {"budget": 25, "subset": 250}),
}
# Each column's title, the factor that it is shown at, and its decimals.
COLUMNS = {
    "accuracy": ("Accuracy", 100, 1),
    "ece": ("ECE", 100, 1),
    "sampling_bias": ("Sampling bias", 1, 3),
    "query_cpu_seconds": ("Query, ms", 1000, 0),
    "auroc_svhn": ("AUROC, SVHN", 100, 1),
    "shift_accuracy": ("Shifted: accuracy", 100, 1),
    "shift_ece": ("Shifted: ECE", 100, 1),
    "scaled_ece": ("Scaled: ECE", 100, 1),
    "scaled_shift_ece": ("Scaled, shifted: ECE", 100, 1),
}
PLOTTED = list(COLUMNS)[:-2]


class WithScaling(Assessment):
    """Adds the ECE after temperature scaling, which does not depend on the scale of the logits."""

    def __init__(self, trainer, test, ood, scaling):
        super().__init__(trainer, test, ood, "generated", None)
        self.scaling = load_images(scaling, trainer, None, None, True)

    def record(self, probe, query, query_encoder):
        record = super().record(probe, query, query_encoder)
        model, held = copy.deepcopy(probe.detector.model), self.scaling.embed(probe.encoder)
        targets = [model.classes.index(x) if x in model.classes else -1 for x in held.labels]
        model.scale_confidence(model.predict(held).logits, torch.tensor(targets))
        (shifted,) = self.shifted
        for name, images in (("scaled_ece", self.test), ("scaled_shift_ece", shifted.images)):
            record[name] = classification_metrics(model, images.embed(probe.encoder))["ece"]
        return record


def table_of(data, folder, files, out):
    with open(out, "w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["path", "label"])
        for each in sorted((data / folder).iterdir()):
            table.writerows((path, each.name) for path in sorted(each.iterdir())[files])
    return out


def run_all(arguments):
    """What `run_scal` does, but the runs share one loaded backbone and its features."""
    data, out, runtime = arguments.data, arguments.out, Runtime(precision="fp32")
    first = Trainer(resolve(None, {"backbone": arguments.backbone}), runtime, cache=True)

    @functools.cache
    def prepared(name):
        (out / name).mkdir(parents=True, exist_ok=True)
        pool, test, scaling = (
            table_of(data, *getattr(TASKS[name], role), out / name / f"{role}.csv")
            for role in ("pool", "test", "scaling")
        )
        return pool, WithScaling(first, test, data / "cifar/ood/svhn", scaling)

    @functools.cache
    def pool_of(name, seed):
        imbalance = TASKS[name].settings.get("imbalance", 1)
        return Pool(prepared(name)[0], None, None, oracle=True, imbalance=imbalance, seed=seed)

    for seed in range(arguments.seeds):  # outermost, so that a stopped run still has every cell
        for name in arguments.tasks:
            for strategy in STRATEGIES:
                settings = SETTINGS | TASKS[name].settings | {"strategy": strategy}
                settings |= {"rounds": arguments.rounds, "backbone": arguments.backbone}
                run = plan_run(out / name / strategy / f"seed-{seed}", None, settings, seed)
                if len(run.rounds) >= arguments.rounds:
                    continue
                trainer = Trainer(recipe_of(run.recipe), runtime, frozen=first.frozen)
                pool, assessment = pool_of(name, seed), prepared(name)[1]
                with locked(run.folder):
                    write_run(run)
                    Rounds(run, trainer, pool, assessment, None, 0.05, "csv").finish()
                print(f"seed {seed}, {name}, {strategy}", flush=True)


def results_of(folder, seeds, rounds):
    """[seeds, rounds] for each strategy and column, of the seeds that all have finished."""
    found = {}
    for strategy in STRATEGIES:
        runs = [folder / strategy / f"seed-{seed}" for seed in range(seeds)]
        records = grouped(compare_runs(list(filter(is_run, runs))), lambda each: each["seed"])
        found[strategy] = [own[:rounds] for own in records.values() if len(own) >= rounds]
    finished = min(map(len, found.values()))
    return {
        strategy: {
            column: np.array([[each[column] for each in own] for own in runs[:finished]], float)
            for column in (*COLUMNS, "labels")
        }
        for strategy, runs in found.items()
    }


def final(results, strategy, column):
    """For each seed: the last round's value, or the median query's time."""
    values = COLUMNS[column][1] * results[strategy][column]
    return np.median(values[:, 1:], 1) if column == "query_cpu_seconds" else values[:, -1]


def measures(results, strategy):
    """The table's columns, with the mean accuracy over all rounds after the last round's."""
    accuracy, *others = ((final(results, strategy, c), COLUMNS[c][2]) for c in COLUMNS)
    return [accuracy, (100 * results[strategy]["accuracy"].mean(1), 1), *others]


def print_tables(name, results):
    seeds, titles = len(results["random"]["labels"]), [title for title, _, _ in COLUMNS.values()]
    titles.insert(1, "Mean of all rounds")
    print(f"\n{name}: the mean and standard deviation of {seeds} seeds")
    row("", *titles)
    for strategy in STRATEGIES:
        cells = measures(results, strategy)
        row(strategy, *(f"{v.mean():.{n}f} ± {v.std(ddof=1):.{n}f}" for v, n in cells))
    print(f"\n{name}: differences, paired by seed, with their 95% intervals")
    row("", *titles)
    for ours in (*SCAL, "auto"):
        for other in BASELINES:
            cells = []
            for (a, n), (b, _) in zip(*(measures(results, s) for s in (ours, other)), strict=True):
                margin = stats.t.ppf(0.975, seeds - 1) * stats.sem(a - b)
                cells.append(f"{(a - b).mean():+.{n}f} ± {margin:.{n}f}")
            row(f"{ours} - {other}", *cells)


def draw(by_task, path):
    figure = Figure(figsize=(3.3 * len(by_task), 1.9 * len(PLOTTED)), dpi=90, layout="constrained")
    grid = figure.subplots(len(PLOTTED), len(by_task), sharex="col", squeeze=False)
    for plots, (name, results) in zip(grid.T, by_task.items(), strict=True):
        plots[0].set_title(name)
        plots[-1].set_xlabel("labels")
        for axes, column in zip(plots, PLOTTED, strict=True):
            title, factor, _ = COLUMNS[column]
            for strategy, found in results.items():
                labels, values = found["labels"].mean(0), factor * found[column]
                mean, spread = values.mean(0), values.std(0, ddof=1)
                style = "--" if strategy in BASELINES else "-"
                axes.plot(labels, mean, style, linewidth=1.3, label=strategy)
                axes.fill_between(labels, mean - spread, mean + spread, alpha=0.08)
            axes.set_ylabel(title if axes in grid[:, 0] else "")
            axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path)
    Image.open(path).convert("RGB").quantize(128).save(path, optimize=True)  # a third of the size


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "out"):
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--backbone", default="dinov2-small")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    tune_process()
    run_all(arguments)
    by_task = {
        name: results_of(arguments.out / name, arguments.seeds, arguments.rounds)
        for name in arguments.tasks
    }
    for name, results in by_task.items():
        print_tables(name, results)
    draw(by_task, arguments.out / "curves.png")
