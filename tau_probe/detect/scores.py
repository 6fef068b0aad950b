"""A probe's verdicts on some images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch

from tau_probe.core.embeddings import Outputs

from .detector import PROBABILITIES
from .state import State

NOT_FINITE = "the features are NaN or infinite"
_COLUMNS = {
    "path": str,
    "score": float,
    "p_value": float,
    "is_ood": bool,
    "label": str,
    "confidence": float,
    "error": str,
}


@dataclass(eq=False)
class Scores:
    """One entry for each image, in the order given, even when one image was given.

    An image that could not be scored has its reason in `error`, NaN for its numbers, no label, and
    False for `is_ood`. `scores` holds every scorer's score by name; `score` is the first.
    `temperature` is NaN unless the probe has a TaU scorer.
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

    def __len__(self) -> int:
        return len(self.path)

    def records(self) -> Iterator[dict[str, Any]]:
        """Rows of plain Python values, as in `scores.csv`, with None where a cell is empty."""
        columns = {name: getattr(self, name) for name in _COLUMNS}
        columns |= dict(list(self.scores.items())[1:]) | {"temperature": self.temperature}
        lists = [c.tolist() if isinstance(c, np.ndarray) else c for c in columns.values()]
        for values in zip(*lists, strict=True):
            row = {name: v if v == v else None for name, v in zip(columns, values, strict=True)}
            yield row if row["p_value"] is not None else {**row, "is_ood": None}

    @staticmethod
    def concatenate(parts: Sequence["Scores"]) -> "Scores":
        def joined(values: list[Any]) -> Any:
            if isinstance(values[0], dict):
                return {name: joined([value[name] for value in values]) for name in values[0]}
            if isinstance(values[0], list):
                return [entry for value in values for entry in value]
            return np.concatenate(values)

        if len(parts) == 1:
            return parts[0]
        return Scores(*(joined([getattr(part, f.name) for part in parts]) for f in fields(Scores)))


def table_columns(state: State) -> dict[str, type]:
    further = list(state.head.scorers)[1:]
    if any(hasattr(scorer, "temperature") for scorer in state.head.scorers.values()):
        further.append("temperature")
    return _COLUMNS | dict.fromkeys(further, float)


def judge(state: State, outputs: Outputs, paths: list[str], errors: list[str]) -> Scores:
    """`outputs` holds the rows whose error is empty."""
    head, count = state.head, len(paths)
    found = head.in_parts(outputs)
    readable = np.flatnonzero([not error for error in errors])
    finite = (found["scores"].isfinite().all(1) & outputs["features"].isfinite().all(1)).numpy()
    rows, errors = readable[finite], list(errors)
    for row in readable[~finite]:
        errors[row] = NOT_FINITE

    def spread(values: torch.Tensor | None, blank: float = np.nan) -> np.ndarray:
        column = np.full(count, blank, np.float32 if values is None else values.numpy().dtype)
        if values is not None:
            column[rows] = values.numpy()[finite]
        return column

    ranks = head.ranks(found["scores"][:, 0])
    p_value = ranks.double() / (head.calibration_size + 1) if head.calibration_size else None
    confidence = None
    labels: list[str | None] = [None] * count
    if PROBABILITIES in found:
        confidence, predicted = found[PROBABILITIES].max(1)
        names = [*state.classes, None]
        labels = [names[index] for index in spread(predicted, -1)]
    scores = {name: spread(found["scores"][:, i]) for i, name in enumerate(head.scorers)}
    return Scores(
        path=paths,
        score=next(iter(scores.values())),
        p_value=spread(p_value),
        is_ood=spread(ranks <= head.highest_flagged_rank(state.alpha), False),
        label=labels,
        confidence=spread(confidence),
        error=errors,
        temperature=spread(found.get("temperature")),
        scores=scores,
    )
