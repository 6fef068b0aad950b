"""A strategy, joined to what it needs from a probe."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tau_probe.core.devices import CPU, on_device
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import TauProbeError, require
from tau_probe.core.neighbours import nearest_distance
from tau_probe.core.rows import Rows
from tau_probe.detect.classifier import AnyClassifier, Classifier, with_logits
from tau_probe.detect.cross_fit import cross_fit
from tau_probe.detect.fit_data import FitData
from tau_probe.detect.model import ROWS_AT_ONCE, Model
from tau_probe.detect.scorers import SCORERS, Scorer
from tau_probe.detect.splits import calibration_folds, find_groups
from tau_probe.labels.records import Selected
from .strategies import STRATEGIES, Random, StrategyChoice
from .strategies.base import Candidates, Pick
from .strategies.filters import COPY_WITHIN, TRAINED_COPY_WITHIN, like_junk, without_copies
from .strategies.moments import moments_of, near_any

SIGNAL = "signal"  # the name, among a pool's extras, of the values that the strategy ranks by
_LOGITS = "class_logits"  # likewise, of the model's classifier
_UNFAMILIAR_ABOVE = 0.95  # a quantile of the held-out known images' scores
_MIN_HELD_OUT = 30  # With fewer, that quantile is little more than the largest score.
_POOL_ON_MAP = 1500  # bounds the time of the report's t-SNE


@dataclass
class ChosenBatch:
    picks: list[Selected]
    like_junk: int


class Query:
    """With no probe, or too few classes, a strategy that needs them is random, as in SCAL.

    It runs on the model's device, or without a model, on `device`.
    """

    def __init__(
        self, strategy: StrategyChoice, model: Model | None, device: torch.device = CPU
    ) -> None:
        self._device = model.device if model else device
        strategy, classes = STRATEGIES.build(strategy), len(model.classes) if model else 0
        needs_probe = strategy.scorer or strategy.output
        if (needs_probe and model is None) or (strategy.needs_classes and classes < 2):
            strategy = Random()
        self.name, self.strategy = STRATEGIES.name_of(type(strategy)), strategy
        self._model, self._scorer = model, None
        self._classifier = self._scorers_classifier = model.classifier if model else None
        if model and strategy.scorer:
            self._scorer, self._scorers_classifier = _scorer_named(model, strategy.scorer)
        elif model and strategy.explore is not None and len(model.known_scores) >= _MIN_HELD_OUT:
            self._scorer = model.first_scorer

    @property
    def inputs(self) -> set[str]:
        """The backbone outputs that `assess` reads."""
        scored = self._scorer.inputs if self._scorer else ()
        inputs = {"features", *scored}
        if self._classifier is not None:
            inputs |= self._classifier.inputs
        if self.strategy.output:
            inputs.add(self.strategy.output)
        return inputs

    @torch.no_grad()
    def assess(self, images: Embeddings) -> Embeddings:
        """Reduce the other outputs to the strategy's signal, and drop any labels."""
        if missing := sorted(self.inputs - images.outputs.keys()):
            advice = (
                f"It comes from an encoder trained by `tau-probe scal --strategy {self.name}`."
                if self.strategy.output
                else "Embed the pool with `tau-probe embed --backbone PROBE`."
            )
            raise TauProbeError(f"{self.name} needs the backbone's {missing[0]}. {advice}")
        found: dict[str, list[Tensor]] = defaultdict(list)
        for start in range(0, len(images), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            outputs = {name: images.outputs[name][rows].to(self._device) for name in self.inputs}
            if self.strategy.output:
                found[SIGNAL].append(outputs[self.strategy.output][:, 0])
            elif self._scorer:
                found[SIGNAL].append(self._scorer(with_logits(self._scorers_classifier, outputs)))
            if self._classifier:
                batch = self._classifier.batch(outputs)
                found[_LOGITS].append(self._classifier.label_logits(batch))
        return replace(images, labels=[], extras={n: torch.cat(each) for n, each in found.items()})

    def choose(
        self,
        pool: Embeddings,
        budget: int,
        generator: torch.Generator,
        *,
        random: int = 0,
        excluded: Embeddings | None = None,
        seen: Rows | None = None,
        whole_images: bool = False,
    ) -> ChosenBatch:
        """`pool` comes from `assess`. `random` of the picks are drawn first, to calibrate.

        No pick shows the moment of another, or of a row of `seen`, which by default is `excluded`.
        With `whole_images`, all the boxes of an image are of one moment.
        """
        known, junk = self._covered(pool, excluded)
        everything = self._candidates(pool, torch.cat([known, junk]))
        everything = replace(everything, known=self._covered(pool, None)[0], junk=junk)
        seen = seen or (excluded.rows if excluded else Rows.of([]))
        rows = torch.arange(len(pool))
        if (moments := moments_of(Rows.concatenate([pool.rows, seen]), whole_images)) is not None:
            rows = rows[~near_any(moments[: len(pool)], moments[len(pool) :])]
            everything = replace(everything, moment=moments[: len(pool)])[rows]
        random = budget if self.name == "random" else random
        chosen, drawn, unwanted = on_device(
            lambda device: self._pick(everything.to(device), known, budget, random, generator),
            self._device,
            [self.strategy],
        )
        picks = [(pick, self.name) for pick in chosen] + [(pick, "random") for pick in drawn]
        picks = [(Pick(int(rows[row]), reason), picked) for (row, reason), picked in picks]
        guesses = self._predicted(pool, [pick.row for pick, _ in picks])
        selected: list[Selected] = []
        for (pick, picked), (predicted, confidence) in zip(picks, guesses, strict=True):
            selected.append(
                Selected.of(
                    pool,
                    pick.row,
                    rank=len(selected) + 1,
                    picked=picked,
                    reason=pick.reason,
                    predicted=predicted,
                    confidence=confidence,
                )
            )
        return ChosenBatch(selected, unwanted)

    def _pick(
        self,
        everything: Candidates,
        known: Tensor,
        budget: int,
        random: int,
        generator: torch.Generator,
    ) -> tuple[list[Pick], list[Pick], int]:
        """The strategy's picks, the random ones, and how many candidates were like junk."""
        trained = self._model is not None and self._model.trained_on
        within = TRAINED_COPY_WITHIN if trained else COPY_WITHIN
        drawn = without_copies(Random().choose, everything, random, generator, within)
        if budget <= random:
            return [], drawn, 0
        features, taken = everything.features, [pick.row for pick in drawn]
        unwanted = like_junk(features, everything.junk, known.to(features.device))
        open_rows = ~unwanted
        open_rows[taken] = False
        if everything.moment is not None:
            open_rows &= ~near_any(everything.moment, everything.moment[taken])
        rows = open_rows.nonzero()[:, 0]
        rest = (everything if open_rows.all() else everything[rows]).covering(features[taken])
        found = without_copies(self.strategy.choose, rest, budget - len(drawn), generator, within)
        return [Pick(int(rows[row]), reason) for row, reason in found], drawn, int(unwanted.sum())

    def map_of(self, batch: ChosenBatch, pool: Embeddings) -> tuple[Tensor, list[str], np.ndarray]:
        """The picks and some others, with their predicted classes. `pool` is in random order."""
        picked = [pick.index for pick in batch.picks]
        shown = picked[: _POOL_ON_MAP // 2]
        rows = shown + sorted(set(range(min(len(pool), _POOL_ON_MAP))) - set(picked))
        groups = [label or "pool" for label, _ in self._predicted(pool, rows)]
        return pool.features[rows], groups, np.arange(len(rows)) < len(shown)

    def own_score(self, images: Embeddings) -> Tensor:
        """How unfamiliar the strategy itself finds each image; the entropy if it has no view."""
        pool = self.assess(images)
        if SIGNAL in pool.extras:
            return pool.extras[SIGNAL]
        known = self._covered(pool, None)[0]
        probabilities = self._candidates(pool, known).probabilities
        if self.name == "coreset" or probabilities is None:
            return nearest_distance(pool.features, known)
        return torch.special.entr(probabilities).sum(1)

    def _predicted(
        self, pool: Embeddings, rows: list[int]
    ) -> list[tuple[str | None, float | None]]:
        if not (self._model and self._classifier):
            return [(None, None)] * len(rows)
        confidence, classes = self._probabilities(pool.extras[_LOGITS][rows]).max(1)
        names = (self._model.classes[index] for index in classes.tolist())
        return list(zip(names, confidence.tolist(), strict=True))

    def _probabilities(self, logits: Tensor) -> Tensor:
        assert self._classifier is not None
        return self._classifier.probabilities(logits.to(self._device)).cpu()

    def _covered(self, pool: Embeddings, excluded: Embeddings | None) -> tuple[Tensor, Tensor]:
        sets = filter(None, (self._model.fitted_images.sample if self._model else None, excluded))
        covered = Embeddings.concatenate(sets)
        features = covered.features.reshape(-1, pool.features.shape[1])
        is_junk = torch.tensor([label == JUNK for label in covered.labels], dtype=torch.bool)
        return features[~is_junk], features[is_junk]

    def _candidates(self, pool: Embeddings, covered: Tensor) -> Candidates:
        candidates = Candidates(pool.features, covered, signal=pool.extras.get(SIGNAL))
        if self._model is None:
            return candidates
        model = self._model
        if self._classifier is not None and len(model.classes) > 1:
            # A temperature set on a few chosen images is too noisy to weight doubt by.
            logits, fitted = pool.extras[_LOGITS], not self._classifier.on_unit_features
            probabilities = logits.softmax(1) if fitted else self._probabilities(logits)
            candidates = replace(candidates, probabilities=probabilities)
        if self.strategy.explore is None or candidates.signal is None:
            return candidates
        unfamiliar = candidates.signal > float(model.known_scores.quantile(_UNFAMILIAR_ABOVE))
        unseen = min(_unseen_share(self._model), float(unfamiliar.float().mean()))
        return replace(candidates, unfamiliar=unfamiliar, unseen=unseen)


def _unseen_share(model: Model) -> float:
    """Good and Turing's estimate of the classes with no label: the share seen exactly once."""
    counts = Counter(
        label for label in model.fitted_images.sample.labels if label not in (None, JUNK)
    )
    return sum(count == 1 for count in counts.values()) / max(counts.total(), 1)


def _scorer_named(model: Model, name: str) -> tuple[Scorer, AnyClassifier | None]:
    """A model keeps a sample of its images' features, which is enough to fit another scorer."""
    if name in model.scorers:
        return model.scorers[name], model.classifier
    require(len(model.fitted_images.sample), f"{name} needs a probe that was fitted on images.")
    data = FitData.of(model.fitted_images.sample, model.seed)
    unfitted = SCORERS.build(name)

    def fit(device: torch.device) -> tuple[Scorer, AnyClassifier | None]:
        known = data.known.to(device)
        scorer, classifier = unfitted.prepared(known), Classifier() if data.classes else None
        splits = []
        if scorer.tunes:
            groups = find_groups(known, data.images.rows)
            splits = calibration_folds(known, data.is_random, groups)
        cross_fit({name: scorer}, classifier, known, splits)
        return scorer.to(model.device), classifier.to(model.device) if classifier else None

    return on_device(fit, model.device, [unfitted])
