"""A detector's verdicts on some images."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from tau_probe.core.embeddings import Embeddings
from .notebook import NOTEBOOK_IMAGES, Card, gallery
from .patches.maps import Heat, Maps, heats

if TYPE_CHECKING:
    import pandas

NOT_FINITE = "the features are NaN or infinite"
COLUMNS: dict[str, type] = {
    "path": str,
    "score": float,
    "p_value": float,
    "is_ood": bool,
    "label": str,
    "confidence": float,
    "error": str,
}


class Verdicts(NamedTuple):
    """`Scores` as tensors on the detector's device, [N] each.

    `label` indexes the classes. What a detector lacks is NaN, or -1 for the label. `scores` is
    [N, scorers]; `probabilities` and the mask `prediction_set` are [N, classes]. `map` is
    [N, h, w], on the patches' grid, or [N, 0] without maps.
    """

    score: Tensor
    p_value: Tensor
    is_ood: Tensor
    label: Tensor
    confidence: Tensor
    temperature: Tensor
    scores: Tensor
    probabilities: Tensor
    prediction_set: Tensor
    abstain: Tensor
    map: Tensor


@dataclass(eq=False)
class Scores:
    """One entry for each image, in the order given, even when one image was given.

    An image that could not be scored has its reason in `error`, NaN for its numbers and no label.
    It is flagged and abstains, so that it never passes as familiar.

    Attributes:
        path: Empty for an image that came from memory.
        score: The first scorer's, float32 [N]. Higher is more unfamiliar.
        p_value: The share of known images that score as high, [N]; NaN with no calibration.
        is_ood: Whether `p_value` is at most alpha, or the image was not examined, bool [N].
        label: The predicted class; None without classes.
        confidence: Its calibrated probability, [N].
        error: Why the image could not be scored, or empty.
        temperature: [N]; NaN unless there is a TaU scorer.
        scores: Every scorer's score by name, [N] each.
        probabilities: [N, classes], in the order of `classes`.
        abstain: Whether not to trust `label`, bool [N]: the image is flagged, unreadable, or below
            the confidence that `max_error` asks for.

    Examples:
        >>> result = probe.score("test/red")
        >>> len(result), result.label[0], next(result.records())["error"]
        (10, 'red', '')
    """

    path: list[str]
    score: np.ndarray
    p_value: np.ndarray
    is_ood: np.ndarray
    label: list[str | None]
    confidence: np.ndarray
    error: list[str]
    temperature: np.ndarray
    scores: dict[str, np.ndarray]
    probabilities: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    abstain: np.ndarray = field(default_factory=lambda: np.empty(0, bool))
    in_set: np.ndarray = field(default_factory=lambda: np.empty((0, 0), bool), repr=False)
    classes: tuple[str, ...] = ()
    can_flag: bool = field(default=True, repr=False)  # False with too few calibration images
    heat: list[Heat | None] = field(default_factory=list, repr=False)
    # Gives the pictures of some rows as data URLs, for a notebook.
    thumbnails: Callable[[list[int]], list[str]] | None = field(default=None, repr=False)

    @cached_property
    def prediction_set(self) -> list[list[str]]:
        """The classes that each image may be, the likeliest first. There is always one."""
        sets = []
        for in_set, probabilities in zip(self.in_set, self.probabilities, strict=True):
            members = np.flatnonzero(in_set)
            ranked = members[np.argsort(-probabilities[members], kind="stable")]
            sets.append([self.classes[index] for index in ranked])
        return sets

    @property
    def map(self) -> Maps:
        """`map[i]` is image i's heat map, float32 [height, width]. Its peak is the image's score.

        It needs a probe fitted with `inspect=True`. `map.threshold[i]` is the level that flags.
        """
        return Maps(self.heat, self.error)

    @cached_property
    def box(self) -> list[list[int] | None]:
        """Left, top, right and bottom of each flagged image's strongest region, in its pixels."""
        return [heat.box() if heat else None for heat in self.heat]

    def to_pandas(self) -> "pandas.DataFrame":
        """`records` as a DataFrame, with `prediction_set` and `abstain` if there are classes."""
        import pandas

        table = pandas.DataFrame(self.records(), columns=None if len(self) else list(COLUMNS))
        if not self.classes:
            return table
        return table.assign(prediction_set=self.prediction_set, abstain=self.abstain)

    def _repr_html_(self) -> str:
        rows = np.argsort(-self.score, kind="stable")[:NOTEBOOK_IMAGES].tolist()
        pictures = self.thumbnails(rows) if self.thumbnails else [""] * len(rows)
        cards = [
            Card(picture, self._caption(row)) for row, picture in zip(rows, pictures, strict=True)
        ]
        return gallery(f"{len(self):,} images, {int(self.is_ood.sum()):,} flagged.", cards)

    def _caption(self, row: int) -> list[str]:
        figures = f"{self.score[row]:.3g}, p = {self.p_value[row]:.2g}"
        verdict = "unfamiliar" if self.is_ood[row] else self.label[row] or ""
        return [self.path[row] or f"image {row}", self.error[row] or figures, verdict]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "thumbnails": None}  # It holds on to the images.

    def __len__(self) -> int:
        return len(self.path)

    def records(self) -> Iterator[dict[str, Any]]:
        """Rows of plain Python values, with None for what is not known."""
        columns = {name: getattr(self, name) for name in COLUMNS}
        for name in list(self.scores)[1:]:  # The first is `score`.
            columns[name] = self.scores[name]
        columns["temperature"] = self.temperature
        if any(self.heat):
            columns["box"] = self.box
        lists = [c.tolist() if isinstance(c, np.ndarray) else c for c in columns.values()]
        for values in zip(*lists, strict=True):
            row = dict(zip(columns, map(_none_for_nan, values), strict=True))
            if not (self.can_flag or row["error"]):  # False would claim that it is familiar.
                row["is_ood"] = None
            yield row

    @staticmethod
    def concatenate(parts: Sequence["Scores"]) -> "Scores":
        def joined(*values: Any) -> Any:
            if isinstance(values[0], list):
                return [entry for value in values for entry in value]
            return np.concatenate(values)

        return parts[0] if len(parts) == 1 else _each_column(joined, *parts)


def _none_for_nan(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value


def as_scores(
    found: Verdicts,
    images: Embeddings,
    *,
    scorers: list[str],
    classes: list[str],
    can_flag: bool,
    map_thresholds: Tensor | None,
) -> Scores:
    finite = np.isfinite(found.scores.numpy()).all(1) & np.isfinite(images.features.numpy()).all(1)
    heat: list[Heat | None] = [None] * int(finite.sum())
    if map_thresholds is not None:
        heat = heats(found.map[finite], map_thresholds[finite])
    kept = {name: getattr(found, name).numpy()[finite] for name in Verdicts._fields[:-1]}
    names = [*classes, None]  # A label of -1 is None.
    scores = Scores(
        path=images.paths,
        label=[names[index] for index in kept.pop("label")],
        error=[""] * len(kept["score"]),
        scores=dict(zip(scorers, kept.pop("scores").T, strict=True)),
        in_set=kept.pop("prediction_set"),
        classes=tuple(classes),
        heat=heat,
        can_flag=can_flag,
        **kept,
    )
    return with_failures(scores, images.paths, ["" if ok else NOT_FINITE for ok in finite])


def with_failures(scores: Scores, paths: list[str], errors: list[str]) -> Scores:
    """`scores` holds the rows whose error is empty. Put blank ones between them for the others."""
    if not any(errors):
        return scores
    usable = np.array([not error for error in errors])

    def spread(values: Any) -> Any:
        if isinstance(values, list):
            remaining = iter(values)
            return [next(remaining) if ok else None for ok in usable]
        blank = False if values.dtype == bool else np.nan
        column = np.full((len(usable), *values.shape[1:]), blank, values.dtype)
        column[usable] = values
        return column

    whole = _each_column(spread, scores)
    reasons = [given or own for given, own in zip(errors, whole.error, strict=True)]
    is_ood, abstain = whole.is_ood | ~usable, whole.abstain | ~usable
    return replace(whole, path=paths, error=reasons, is_ood=is_ood, abstain=abstain)


def _each_column(change: Callable[..., Any], *parts: Scores) -> Scores:
    def changed(*values: Any) -> Any:
        if isinstance(values[0], dict):
            return {name: change(*(value[name] for value in values)) for name in values[0]}
        return change(*values) if isinstance(values[0], list | np.ndarray) else values[0]

    return Scores(*(changed(*(getattr(part, f.name) for part in parts)) for f in fields(Scores)))
