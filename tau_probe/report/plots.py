"""Plots as PNG bytes. They use no pyplot state, so they are safe in any program."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch.nn import functional as F

from tau_probe.core import metrics

_MAP_POINTS = 1500  # a bound on the time that t-SNE takes
_LEGEND_ENTRIES = 12  # More would cover the plot.
_MARKED_FRAMES = 200  # With more, their dots would hide the line.
_MARK = "#d62728"


def _plot(title: str, draw: Callable[[Any], Any], x: str = "", y: str = "") -> bytes:
    figure = Figure(figsize=(5.5, 3.8), dpi=130, layout="constrained")
    axes = figure.subplots()
    draw(axes)
    axes.set_title(title, parse_math=False, fontsize=11)
    axes.set(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    # A label that starts with an underscore is hidden, so each gets a leading space.
    handles, labels = axes.get_legend_handles_labels()
    if handles:
        shown = [label[:40] for label in labels[-_LEGEND_ENTRIES:]]
        legend = axes.legend(handles[-_LEGEND_ENTRIES:], shown, fontsize=7, framealpha=0.6)
        for text in legend.get_texts():
            text.set_parse_math(False)
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _label(text: str) -> str:
    return " " + text.encode(errors="replace").decode()


def histogram(scores: Mapping[str, np.ndarray], threshold: float | None) -> bytes:
    filled = {name: values for name, values in scores.items() if len(values)}
    edges = np.histogram_bin_edges(np.concatenate(list(filled.values())).astype(np.float64), 50)

    def draw(axes: Any) -> None:
        for name, values in filled.items():
            axes.hist(values, edges, density=True, alpha=0.55, label=_label(name))
        if threshold is not None:
            axes.axvline(threshold, color=_MARK, linestyle="--", label="threshold")

    return _plot("Scores", draw, "score (higher is more unfamiliar)", "density")


def timeline(
    times: np.ndarray,
    scores: np.ndarray,
    events: Sequence[tuple[float, float]],
    threshold: float | None,
) -> bytes:
    def draw(axes: Any) -> None:
        axes.plot(times, scores, linewidth=1, marker="." if len(times) < _MARKED_FRAMES else "")
        spans = [(start, end - start) for start, end in events]
        across = axes.get_xaxis_transform()
        axes.broken_barh(spans, (0, 1), transform=across, color=_MARK, alpha=0.15, linewidth=2)
        if threshold is not None:
            axes.axhline(threshold, color=_MARK, linestyle="--", label="threshold")

    return _plot("Scores over time, with events shaded", draw, "seconds", "score")


def roc_curves(known: np.ndarray, others: Mapping[str, np.ndarray], scorer: str) -> bytes:
    def draw(axes: Any) -> None:
        axes.plot([0, 1], [0, 1], color="#bbb", linewidth=1)
        for name, scores in others.items():
            axes.plot(*metrics.roc(known, scores), label=_label(name))

    return _plot(f"ROC of {scorer}", draw, "known images flagged", "unfamiliar images flagged")


def reliability(sets: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> bytes:
    def draw(axes: Any) -> None:
        axes.plot([0, 1], [0, 1], color="#bbb", linewidth=1)
        for name, (probabilities, targets) in sets.items():
            correct = probabilities.argmax(1) == targets
            share, confidence, accuracy = metrics.reliability(probabilities.max(1), correct).T
            (line,) = axes.plot(confidence, accuracy, linewidth=1, label=_label(name))
            axes.scatter(confidence, accuracy, 8 + 200 * share, color=line.get_color())

    return _plot("Reliability (larger dots hold more images)", draw, "confidence", "accuracy")


def feature_map(
    features: torch.Tensor, groups: Sequence[str], marked: np.ndarray, mark: str, title: str = ""
) -> bytes:
    """A t-SNE map of at most _MAP_POINTS rows. Up to half of them are `marked` ones."""
    from sklearn.manifold import TSNE

    order = np.random.default_rng(0).permutation(len(features))
    chosen = order[marked[order]][: _MAP_POINTS // 2]
    rows = np.r_[chosen, order[~marked[order]][: _MAP_POINTS - len(chosen)]]
    unit = F.normalize(features[rows]).numpy()
    points = np.random.default_rng(0).random((len(rows), 2))  # for data that t-SNE cannot take
    if len(rows) > 4 and unit.shape[1] > 1 and unit.std(0).max() > 1e-6:
        perplexity = min(30, (len(rows) - 1) / 3)
        points = TSNE(perplexity=perplexity, max_iter=400, random_state=0).fit_transform(unit)
    names = np.array(groups)[rows]

    def draw(axes: Any) -> None:
        palette = colormaps["tab10" if len(set(names)) <= 10 else "tab20"]
        for index, name in enumerate(sorted(set(names))):
            colour = "#b8bfca" if name == "pool" else palette(index % palette.N)
            axes.scatter(*points[names == name].T, 7, color=colour, label=_label(name))
        if len(chosen):
            axes.scatter(
                *points[: len(chosen)].T, 18, "black", marker="x", linewidths=0.7, label=mark
            )
        axes.set(xticks=[], yticks=[])

    return _plot(title or "Map (t-SNE): similar images lie close", draw)


def curves(title: str, x: str, series: Mapping[str, tuple[Sequence[float], Any]]) -> bytes:
    """Each series is x values and the repeats at each: their mean is drawn, with one deviation."""

    def draw(axes: Any) -> None:
        for name, (positions, values) in series.items():
            mean = np.array([np.mean(repeats) for repeats in values])
            spread = np.array([np.std(repeats) for repeats in values])
            axes.plot(positions, mean, marker=".", label=_label(name))
            axes.fill_between(positions, mean - spread, mean + spread, alpha=0.15)

    return _plot(title, draw, x)


def boxes(title: str, x: str, series: Mapping[str, Mapping[int, Sequence[float]]]) -> bytes:
    def draw(axes: Any) -> None:
        width = 0.8 / len(series)
        for index, (name, by_position) in enumerate(series.items()):
            axes.boxplot(
                list(by_position.values()),
                positions=[p - 0.4 + (index + 0.5) * width for p in by_position],
                widths=0.9 * width,
                patch_artist=True,
                manage_ticks=False,
                boxprops={"facecolor": f"C{index}"},
                medianprops={"color": "black"},
                label=_label(name),
            )

    return _plot(title, draw, x)
