"""A strategy, joined to what it needs from a probe."""

from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import TauProbeError
from tau_probe.detect.detector import Head
from tau_probe.detect.fitting import fit_head
from tau_probe.detect.known_images import prepare
from tau_probe.detect.state import State

from .labels.records import Selected
from .strategies import STRATEGIES, strategy_named
from .strategies.base import Candidates, Pick
from .strategies.screening import COPY_WITHIN, TRAINED_COPY_WITHIN, like_junk, without_copies

SIGNAL = "signal"  # the name, among a pool's extras, of the values that the strategy ranks by
_UNFAMILIAR_ABOVE = 0.95  # a quantile of the held-out known images' scores
_MIN_HELD_OUT = 30


@dataclass
class Batch:
    picks: list[Selected]
    features: Tensor  # of the picks
    like_junk: int


class Query:
    """With no probe, or too few classes, a strategy that needs them is random, as in SCAL."""

    def __init__(self, name: str, state: State | None, explore: float = 0.05) -> None:
        strategy = strategy_named(name)
        classes = len(state.classes) if state else 0
        needs_probe = strategy.scorer or strategy.output
        if (needs_probe and state is None) or (strategy.needs_classes and classes < 2):
            name = "random"
        self.name, self.strategy = name, STRATEGIES[name]
        self._state, self._explore = state, explore
        self._head, self._scorer = state and state.head, self.strategy.scorer
        if state and self._scorer and self._scorer not in state.head.scorers:
            self._head = _fitted_on_memory(state, self._scorer)
        if state and name == "auto" and len(state.head.held_out) >= _MIN_HELD_OUT:
            self._scorer = next(iter(state.head.scorers))

    @property
    def inputs(self) -> set[str]:
        """The backbone outputs that `assess` reads."""
        scored = self._head.scorers[self._scorer].inputs if self._head and self._scorer else set()
        return {"features", *scored, *filter(None, [self.strategy.output])}

    @torch.no_grad()
    def assess(self, images: Embeddings) -> Embeddings:
        """Reduce the other outputs to the strategy's signal, and drop any labels."""
        if missing := sorted(self.inputs - images.outputs.keys()):
            advice = (
                f"It comes from an encoder trained by `scal --strategy {self.name}`."
                if self.strategy.output
                else "Embed the pool with `embed --backbone PROBE`."
            )
            raise TauProbeError(f"{self.name} needs the backbone's {missing[0]}. {advice}")
        extras = {}
        if self.strategy.output:
            extras[SIGNAL] = images.extras[self.strategy.output][:, 0]
        elif self._head and self._scorer:
            scorer = self._head.scorers[self._scorer]
            parts = (images[start : start + 1024] for start in range(0, len(images), 1024))
            extras[SIGNAL] = torch.cat([scorer(self._head.with_logits(p.outputs)) for p in parts])
        return replace(images, labels=[], extras=extras)

    def choose(
        self,
        pool: Embeddings,
        budget: int,
        generator: torch.Generator,
        *,
        random: int = 0,
        excluded: Embeddings | None = None,
    ) -> Batch:
        """`pool` comes from `assess`. `random` of the picks are drawn first, so they stay fair."""
        known, junk = self._covered(pool, excluded)
        everything = self._candidates(pool, torch.cat([known, junk]))
        within = (
            TRAINED_COPY_WITHIN
            if self._state and "training" in self._state.details
            else COPY_WITHIN
        )
        if self.name == "random":
            random = budget
        drawn = without_copies(STRATEGIES["random"].choose, everything, random, generator, within)

        chosen: list[Pick] = []
        unwanted = torch.zeros(len(pool), dtype=torch.bool)
        if budget > random:
            unwanted = like_junk(pool.features, junk, known)
            open_rows = ~unwanted
            open_rows[[pick.row for pick in drawn]] = False
            rows = open_rows.nonzero()[:, 0]
            rest = everything if open_rows.all() else everything[rows]
            rest = rest.covering(pool.features[[pick.row for pick in drawn]])
            found = without_copies(
                self.strategy.choose, rest, budget - len(drawn), generator, within
            )
            chosen = [Pick(int(rows[pick.row]), pick.reason) for pick in found]

        picks = [(pick, self.name) for pick in chosen] + [(pick, "random") for pick in drawn]
        features = pool.features[[pick.row for pick, _ in picks]]
        selected = [
            Selected(pool.paths[row], rank, *guess, reason, picked, pool.hashes[row], row)
            for rank, (((row, reason), picked), guess) in enumerate(
                zip(picks, self.predict(features), strict=True), 1
            )
        ]
        return Batch(selected, features, int(unwanted.sum()))

    def predict(self, features: Tensor) -> list[tuple[str | None, float | None]]:
        classifier = self._state and self._state.head.classifier
        if not (self._state and classifier):
            return [(None, None)] * len(features)
        confidence, classes = classifier.probabilities(classifier(features)).max(1)
        names = (self._state.classes[index] for index in classes.tolist())
        return list(zip(names, confidence.tolist(), strict=True))

    def own_score(self, images: Embeddings) -> Tensor:
        """How unfamiliar the strategy itself finds each image; the entropy if it has no view."""
        pool = self.assess(images)
        if SIGNAL in pool.extras:
            return pool.extras[SIGNAL]
        known = self._covered(pool, None)[0]
        probabilities = self._candidates(pool, known).probabilities
        if self.name == "coreset" or probabilities is None:
            return torch.cat([torch.cdist(p, known).amin(1) for p in pool.features.split(2048)])
        return torch.special.entr(probabilities).sum(1)

    def _covered(self, pool: Embeddings, excluded: Embeddings | None) -> tuple[Tensor, Tensor]:
        sets = filter(None, (self._state.memory.sample if self._state else None, excluded))
        covered = Embeddings.concatenate(sets)
        features = covered.features.reshape(-1, pool.features.shape[1])
        is_junk = torch.tensor([label == JUNK for label in covered.labels], dtype=torch.bool)
        return features[~is_junk], features[is_junk]

    def _candidates(self, pool: Embeddings, covered: Tensor) -> Candidates:
        candidates = Candidates(pool.features, covered, signal=pool.extras.get(SIGNAL))
        if self._state is None:
            return candidates
        head = self._state.head
        if head.classifier is not None and len(self._state.classes) > 1:
            # A temperature set on a few chosen images is too noisy to weight doubt by.
            logits = head.classifier(pool.features)
            fitted = not head.classifier.on_unit_features
            probabilities = logits.softmax(1) if fitted else head.classifier.probabilities(logits)
            candidates = replace(candidates, probabilities=probabilities)
        if self.name != "auto" or candidates.signal is None:
            return candidates
        unfamiliar = candidates.signal > head.held_out.quantile(_UNFAMILIAR_ABOVE)
        unseen = min(_unseen_share(self._state), float(unfamiliar.float().mean()))
        explore = max(self._explore, unseen) if self._explore else 0
        return replace(candidates, unfamiliar=unfamiliar, explore=explore)


def _unseen_share(state: State) -> float:
    """Good and Turing's estimate of the classes with no label: the share seen exactly once."""
    counts = Counter(label for label in state.memory.sample.labels if label not in (None, JUNK))
    return sum(count == 1 for count in counts.values()) / max(counts.total(), 1)


def _fitted_on_memory(state: State, scorer: str) -> Head:
    """A probe keeps a sample of its images' features, which is enough to fit another scorer."""
    if not len(state.memory.sample):
        raise TauProbeError(f"{scorer} needs a probe that was fitted on images.")
    data = prepare(state.memory.sample, state.details.get("seed", 0))
    return fit_head(data.known, [scorer], data.fair, calibrate=False).head
