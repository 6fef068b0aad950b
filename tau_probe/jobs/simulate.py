"""`simulate`: would active learning help on this data? Its own labels answer the queries."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch

from tau_probe.active.query import Query
from tau_probe.active.strategies import STRATEGIES, Strategy, StrategyChoice
from tau_probe.core import metrics, progress
from tau_probe.core.arguments import argument
from tau_probe.core.devices import CPU
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import TauProbeError, require, some
from tau_probe.core.files import PathLike, check_apart, check_not_an_input, check_report_output
from tau_probe.core.registry import split_names
from tau_probe.data.input_types import Images
from tau_probe.data.tables.writer import check_table_output, write_table
from tau_probe.detect.detector import Detector
from tau_probe.detect.diagnostics import warn_of
from tau_probe.detect.evaluation import classification_metrics
from tau_probe.detect.fit_data import FitData
from tau_probe.detect.leaks import without_leaks
from tau_probe.detect.model import Model
from tau_probe.detect.model_fit import fit_model
from tau_probe.detect.scorers.base import MIN_HELD_OUT
from tau_probe.detect.settings import FitSettings
from tau_probe.encode.reader import Reader
from tau_probe.probe.encoder_choice import choose_encoder
from tau_probe.probe.encoder_options import EncoderOptions, EncoderSettings
from tau_probe.probe.probe import fitting_request

_COLUMNS = {
    "strategy": str,
    **dict.fromkeys(("seed", "round", "labels"), int),
    **dict.fromkeys(("accuracy", "ece", "sampling_bias", "query_seconds", "labels_saved"), float),
}
_POOL_SHARE = 0.8  # Each seed draws its own pool, or a strategy with no chance in it never varies.


def simulate(
    data: Images,
    test: Images,
    *,
    budget: int,
    rounds: int,
    strategy: StrategyChoice | Sequence[StrategyChoice] = "auto",
    seeds: int = 3,
    seed: int = 0,
    out: PathLike | None = None,
    report: PathLike | None = None,
    root: PathLike | None = None,
    fps: float | None = None,
    **options: Unpack[EncoderOptions],
) -> list[dict[str, Any]]:
    """Compare strategies with random picks, on images whose labels answer the queries.

    Args:
        data: Labelled images, which stand in for the pool.
        test: Other labelled images to test on.
        budget: Labels a round.
        rounds: How many rounds.
        strategy: Names or `Strategy` instances. `random` is always among them.
        seeds: How many times to repeat.
        seed: The first repeat's.
        out: A table to write.
        report: An HTML file to write.
        root: What paths in tables are relative to.
        fps: Frames to take from each second of a video; 2 by default.
        **options: The backbone, and how to run it.

    Returns:
        A dict for each strategy, seed and round.

    Examples:
        >>> rows = simulate("train/", "test/", budget=6, rounds=1, seeds=1, backbone=model)
        >>> [(row["strategy"], row["labels"]) for row in rows]
        [('auto', 6), ('random', 6)]
    """
    listed = split_names(strategy) if isinstance(strategy, str) else strategy
    names = {
        each if isinstance(each, str) else STRATEGIES.name_of(type(each)): STRATEGIES.build(each)
        for each in [*([listed] if isinstance(listed, Strategy) else listed), "random"]
    }
    if trained := [name for name, each in names.items() if each.output]:
        raise TauProbeError(
            f"{trained[0]} trains its own encoder: run it with `tau-probe scal --oracle`."
        )
    if min(budget, rounds, seeds) < 1:
        raise TauProbeError("The budget, rounds and seeds must each be at least 1.")
    if out is not None:
        check_table_output(out, own_columns=_COLUMNS)
        check_not_an_input(out, [data, test])
    check_report_output(report)
    check_apart(out, report)
    readers = [
        Reader(each, labelled=True, root=root, fps=fps).require_images() for each in (data, test)
    ]
    settings = EncoderSettings(**options)
    encoder, device = choose_encoder(readers[0], settings), settings.torch_device()
    pool, held = (reader.read(encoder, fitting_request(Detector(seed=seed))) for reader in readers)
    given = FitData.of(pool, 0)
    _check_data(given.classes, pool, held, budget * rounds)
    held, diagnostics = without_leaks(given.fitted_images, held, "test")
    warn_of(diagnostics)
    held = held[[row for row, label in enumerate(held.labels) if label != JUNK]]

    rows = []
    with progress.task("Simulating", len(names) * seeds * rounds, "rounds") as advance:
        for repeat in range(seed, seed + seeds):
            size = max(round(_POOL_SHARE * len(pool)), budget * rounds)
            drawn = pool[np.random.default_rng(repeat).permutation(len(pool))[:size]]
            for name, each in names.items():
                steps = label_in_rounds(drawn, each, budget, rounds, repeat, device)
                for number, step in enumerate(steps):
                    quality = _quality(step.model, step.labelled, held, given.classes)
                    where = {"strategy": name, "seed": repeat, "round": number + 1}
                    rows.append({**where, **quality, "query_seconds": step.query_seconds})
                    advance(1)
    _add_labels_saved(rows)
    if out is not None:
        write_table(out, _COLUMNS, rows)
    if report is not None:
        from tau_probe.report.curves import write_simulation_report

        write_simulation_report(report, rows)
    return rows


class Round(NamedTuple):
    model: Model | None
    labelled: Embeddings  # every image so far
    query_seconds: float


def label_in_rounds(
    pool: Embeddings,
    strategy: StrategyChoice,
    budget: int,
    rounds: int,
    seed: int,
    device: torch.device = CPU,
) -> Iterator[Round]:
    generator = torch.Generator().manual_seed(seed)
    model, asked = None, np.empty(0, np.int64)
    for _ in range(rounds):
        rest = np.setdiff1d(np.arange(len(pool)), asked)
        started = time.perf_counter()
        too_early = STRATEGIES.build(strategy).scorer == "tau" and not _can_fit_tau(pool[asked])
        query = Query("random" if too_early else strategy, model, device)
        picks = query.choose(query.assess(pool[rest]), budget, generator).picks
        seconds = time.perf_counter() - started
        asked = np.r_[asked, rest[[pick.index for pick in picks]]]
        labelled = pool[asked]
        if set(labelled.labels) - {JUNK}:
            model = fit_model(labelled, settings=FitSettings(seed=seed), device=device).model
        yield Round(model, labelled, seconds)


def _can_fit_tau(labelled: Embeddings) -> bool:
    """It learns from held-out images of two classes, and a class's only image is never held out."""
    sizes = Counter(label for label in labelled.labels if label != JUNK)
    return len(sizes) >= 2 and sum(size for size in sizes.values() if size > 1) >= MIN_HELD_OUT


def _check_data(classes: list[str], pool: Embeddings, test: Embeddings, needed: int) -> None:
    if None in pool.labels or None in test.labels:
        raise TauProbeError(
            f"simulate needs a label for every image, in the data and in {argument('test')}."
        )
    require(len(classes) >= 2, "simulate needs two or more classes.")
    if unknown := sorted(set(filter(None, test.labels)) - {*classes, JUNK}):
        raise TauProbeError(f"{argument('test')} has classes that the data lacks: {some(unknown)}.")
    if needed > len(pool):
        raise TauProbeError(f"These rounds need {needed:,} images, and there are {len(pool):,}.")


def _quality(
    model: Model | None, labelled: Embeddings, test: Embeddings, classes: list[str]
) -> dict[str, Any]:
    found = classification_metrics(model, test)
    counts = Counter(labelled.labels)
    return {
        "labels": len(labelled),
        "accuracy": found["accuracy"],
        "ece": found["ece"],
        "sampling_bias": metrics.sampling_bias(np.array([counts[name] for name in classes])),
    }


def _add_labels_saved(rows: list[dict[str, Any]]) -> None:
    """How many labels sooner a strategy reaches the accuracy that random has at this round."""
    curves: dict[tuple[str, int], list[dict[str, Any]]] = {}
    for row in rows:
        curves.setdefault((row["strategy"], row["seed"]), []).append(row)
    for (name, seed), curve in curves.items():
        points = [(row["labels"], row["accuracy"]) for row in curve]
        for row, baseline in zip(curve, curves["random", seed], strict=True):
            needed = metrics.labels_to_reach(points, baseline["accuracy"])
            saved = None if needed is None else float(baseline["labels"] - needed)
            row["labels_saved"] = 0.0 if name == "random" else saved
