"""Fitting the classifier and scorers, and scoring each image by a fit that did not see it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tau_probe.core import metrics, progress
from tau_probe.core.embeddings import SCRAMBLED, VIEWS
from .batches import CLASS_LOGITS, FittingSet
from .classifier import AnyClassifier, Classifier, ModelHead, with_logits
from .model import ROWS_AT_ONCE
from .scorers import Scorer
from .scorers.components import ComponentScorer
from .scorers.ridge import Ridge

# Of more images than both of these, a sample is fitted: a copy of them all would double the memory.
_MAX_ROWS = 50_000
_MAX_ROWS_A_CLASS = 200


@dataclass
class OutOfFold:
    rows: Tensor
    scores: Tensor  # [scorers, rows]
    logits: Tensor  # [rows, classes]
    directions: dict[str, float]  # each temperature head's AUROC against scrambled images


def cross_fit(
    scorers: Mapping[str, Scorer],
    classifier: AnyClassifier | None,
    known: FittingSet,
    folds: Iterable[tuple[Tensor, Tensor]],
    left_out: Tensor | None = None,
) -> OutOfFold:
    """Leave every part fitted on all of `known`, and tuned on the rows that `folds` hold out.

    Rows that are `left_out` are scored, but never fitted or tuned on. The parts end on `known`'s
    device, and the result on the CPU.
    """
    splits = list(folds)
    usable = torch.ones(len(known), dtype=torch.bool) if left_out is None else ~left_out
    found: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
    with progress.task("Fitting", len(splits) + 1, "fits") as advance:
        for fitted, left in splits:
            fit_parts(scorers, classifier, _bounded(known, fitted[usable[fitted]]))
            for part in left.split(ROWS_AT_ONCE):
                for key, value in component_scores(scorers, classifier, known.take(part)).items():
                    found[key].append(value)
            advance(1)
        fit_parts(scorers, classifier, _bounded(known, usable.nonzero()[:, 0]))
        advance(1)
    rows = torch.cat([torch.empty(0).long(), *(left for _, left in splits)])
    measures = {key: torch.cat(each) for key, each in found.items()}
    kept = {key: values[usable[rows]] for key, values in measures.items()}
    held = known.take(rows[usable[rows]])
    for name, scorer in scorers.items():
        scorer.tune(held, kept.get((name, ""), torch.empty(0)), kept.get((name, VIEWS)))
    if classifier is not None and splits:
        labelled = held.is_labelled
        classifier.tune(kept[CLASS_LOGITS, ""][labelled], held.targets[labelled])
    if not splits:
        return OutOfFold(rows, torch.empty(len(scorers), 0), torch.empty(0, 0), {})
    directions = {
        name: metrics.auroc(
            *(scorer.combine(measures[name, v]).cpu().numpy() for v in ("", SCRAMBLED))
        )
        for name, scorer in scorers.items()
        if scorer.wants_views
    }
    scores = torch.stack([scorer.combine(measures[name, ""]) for name, scorer in scorers.items()])
    logits = torch.empty(len(rows), 0)
    if classifier is not None:
        logits = classifier.combine(measures[CLASS_LOGITS, ""]).cpu()
    return OutOfFold(rows, scores.detach().cpu(), logits, directions)


def _bounded(known: FittingSet, rows: Tensor) -> FittingSet:
    limit = max(_MAX_ROWS, _MAX_ROWS_A_CLASS * known.classes)
    if len(rows) > limit:
        rows = known.sample(limit, among=rows)
    return known if len(rows) == len(known) else known.take(rows)


def fit_parts(
    scorers: Mapping[str, Scorer], classifier: AnyClassifier | None, known: FittingSet
) -> None:
    if classifier is not None:
        classifier.to(known.device).fit_head(known.labelled())
        known = replace(known, head=(classifier.weight, classifier.bias))
    for scorer in scorers.values():
        scorer.to(known.device).fit(known)
    if isinstance(classifier, Classifier):
        classifier.fit_inner(known.labelled(), _ridges(scorers) if known.guessed is None else [])


def _ridges(scorers: Mapping[str, Scorer]) -> list[Ridge]:
    """The scorers' own regressions on the classes."""
    having = (each for each in scorers.values() if isinstance(each, ComponentScorer))
    return [each.ridge for each in having if not each.clusters]


@torch.no_grad()
def component_scores(
    scorers: Mapping[str, Scorer], classifier: AnyClassifier | None, held: FittingSet
) -> dict[tuple[str, str], Tensor]:
    """Each scorer's measures, keyed by scorer name and the prefix of the images' variant."""
    plain = with_logits(classifier, held.outputs)
    found = {(name, ""): scorer.measure(plain) for name, scorer in scorers.items()}
    if classifier is not None:
        found[CLASS_LOGITS, ""] = classifier.measure(plain)
    for name, scorer in scorers.items():
        if not scorer.wants_views:
            continue
        wanted = scorer.inputs | {"features"}
        wanted |= {"logits"} if isinstance(classifier, ModelHead) else set()
        if views := _variant(held, VIEWS, wanted):
            flat = with_logits(classifier, {key: v.flatten(0, 1) for key, v in views.items()})
            found[name, VIEWS] = scorer.measure(flat).unflatten(0, (len(held), -1))
        # Shuffled columns stand in for scrambled images when only features were given.
        scrambled = _variant(held, SCRAMBLED, wanted) or {
            key: held[key][:, torch.randperm(held[key].shape[1], generator=held.generator())]
            for key in wanted
        }
        found[name, SCRAMBLED] = scorer.measure(with_logits(classifier, scrambled))
    return found


def _variant(held: FittingSet, prefix: str, names: set[str]) -> dict[str, Tensor]:
    present = all(prefix + name in held for name in names)
    return {name: held[prefix + name] for name in names} if present else {}
