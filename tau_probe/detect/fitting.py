"""Fitting a Head, and calibrating it on images that each fit did not see."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from tau_probe.core import metrics, progress
from tau_probe.core.embeddings import SCRAMBLED, VIEWS, Outputs

from . import scorers
from .classifier import Classifier
from .detector import Head
from .folds import folds
from .scorers.base import CLASS_LOGITS, Known
from .scorers.blend import Blend
from .scorers.tau import Tau
from .scorers.tau_linear import LinearTau


@dataclass
class Fit:
    head: Head
    held_out: Tensor  # the rows that were scored out of fold
    directions: dict[str, float]  # each temperature head's AUROC against scrambled images


def fit_head(known: Known, names: list[str], fair: Tensor, *, calibrate: bool = True) -> Fit:
    """`fair` marks the rows that were sampled as future images will be; only they calibrate."""
    # Fitting may be called from a service's no_grad or inference_mode block.
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        head = Head(
            {name: scorers.suited(name, known) for name in names},
            Classifier() if known.classes else None,
        )
        tuned = any(isinstance(scorer, Blend) for scorer in head.scorers.values())
        splits = list(folds(known, fair)) if calibrate or tuned else []
        found: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
        with progress.task("Fitting", len(splits) + 1, "fits") as advance:
            for fitted, left in splits:
                _fit_parts(head, known[fitted])
                for key, value in _measure(head, known[left]).items():
                    found[key].append(value)
                advance(1)
            _fit_parts(head, known)
            advance(1)
        rows = torch.cat([held for _, held in splits]) if splits else torch.empty(0).long()
        measures = {key: torch.cat(parts) for key, parts in found.items()}
        held = known[rows]
        for name, scorer in head.scorers.items():
            scorer.tune(held, measures.get((name, ""), torch.empty(0)), measures.get((name, VIEWS)))
        if calibrate and splits:
            _calibrate(head, held, measures, fair[rows])
        return Fit(head, rows, _directions(head, measures))


def _fit_parts(head: Head, known: Known) -> None:
    if head.classifier is not None:
        head.classifier.fit(known)
    for scorer in head.scorers.values():
        scorer.fit(known)


def _measure(head: Head, held: Known) -> dict[tuple[str, str], Tensor]:
    """Each scorer's measures, keyed by scorer name and the prefix of the images' variant."""
    plain = head.with_logits(held.outputs)
    found = {(name, ""): scorer.measure(plain) for name, scorer in head.scorers.items()}
    if CLASS_LOGITS in plain:
        found[CLASS_LOGITS, ""] = plain[CLASS_LOGITS]
    for name, scorer in head.scorers.items():
        if not isinstance(scorer, Tau | LinearTau):
            continue
        wanted = scorer.inputs | {"features"}
        if views := _variant(held.outputs, VIEWS, wanted):
            flat = head.with_logits({key: value.flatten(0, 1) for key, value in views.items()})
            found[name, VIEWS] = scorer.measure(flat).unflatten(0, (len(held), -1))
        scrambled = _variant(held.outputs, SCRAMBLED, wanted) or {
            key: _shuffle_columns(held.outputs[key], held.generator()) for key in wanted
        }
        found[name, SCRAMBLED] = scorer.measure(head.with_logits(scrambled))
    return found


def _variant(outputs: Outputs, prefix: str, names: set[str]) -> dict[str, Tensor]:
    present = all(prefix + name in outputs for name in names)
    return {name: outputs[prefix + name] for name in names} if present else {}


def _shuffle_columns(values: Tensor, generator: torch.Generator) -> Tensor:
    """Stands in for scrambled images when only features were given."""
    return values[:, torch.randperm(values.shape[1], generator=generator)]


def _calibrate(
    head: Head, held: Known, measures: dict[tuple[str, str], Tensor], fair: Tensor
) -> None:
    scores = torch.stack([s.combine(measures[name, ""]) for name, s in head.scorers.items()])
    head.calibration, head.held_out = scores[:, fair].sort().values, scores[0].sort().values
    if head.classifier is not None and held.classes > 1:
        head.classifier.calibrate(measures[CLASS_LOGITS, ""], held.targets)


def _directions(head: Head, measures: dict[tuple[str, str], Tensor]) -> dict[str, float]:
    return {
        name: metrics.auroc(*(scorer.combine(measures[name, v]).numpy() for v in ("", SCRAMBLED)))
        for name, scorer in head.scorers.items()
        if (name, SCRAMBLED) in measures
    }
