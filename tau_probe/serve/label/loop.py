"""The labelling loop: fit on the labels so far, and pick a batch. Features stay in memory."""

import warnings
from collections.abc import Collection
from dataclasses import replace

import torch

from tau_probe.active.accuracy import Accuracy, estimate_accuracy
from tau_probe.active.query import Query
from tau_probe.active.strategies.base import centred_on
from tau_probe.active.strategies.filters import like_junk
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import TauProbeWarning
from tau_probe.data.items import absolute
from tau_probe.detect.detector import Detector
from tau_probe.labels.table import Row
from .questions import Question, Questions

_SCORER = "knn"  # It only marks the unfamiliar images, and someone is waiting for it.
_CANDIDATES, _POOL_FOR_ACCURACY, _LOOK_ALIKES = 3000, 3000, 23
_CURVE_UP_TO = 3000


class Loop(Questions):
    """`elsewhere` holds labelled images outside the pool; `fitted` a probe's, with their labels."""

    def __init__(
        self,
        pool: Embeddings,
        elsewhere: Embeddings,
        fitted: Embeddings,
        reading: Preprocessing,
        *,
        budget: int,
        random_share: float,
        seed: int,
    ) -> None:
        self.paths, self.hashes, self.reading = (
            list(map(absolute, pool.paths)),
            pool.hashes,
            reading,
        )
        self.classes = []
        self._images = Embeddings.concatenate([pool, elsewhere, fitted])
        self._budget, self._random, self._seed = budget, round(random_share * budget), seed
        self._generator = torch.Generator().manual_seed(seed)
        firsts: dict[str, int] = {}
        # Copies of one file count as the first of them.
        self._first = [firsts.setdefault(k, row) for row, k in enumerate(self._images.identities())]
        paths = map(absolute, self._images.paths)
        self._by_key = dict(zip(paths, self._first, strict=True)) | firsts
        self._fitted = {
            self._first[row]: (label, self._images.picked[row])
            for row in range(len(pool) + len(elsewhere), len(self._images))
            if (label := self._images.labels[row])
        }
        self._centred = centred_on(pool.features[:: max(1, len(pool) // _CANDIDATES)])

    def next_batch(self, rows: list[Row], passed: Collection[tuple[int, str]]) -> list[Question]:
        labelled, unlabelled = self._sorted(rows)
        skipped = torch.tensor([image for image, _ in passed], dtype=torch.long)
        unlabelled = unlabelled[~torch.isin(unlabelled, skipped)]
        places = unlabelled[torch.randperm(len(unlabelled), generator=self._generator)]
        places = places[: max(_CANDIDATES, 2 * self._budget)]
        if not len(places):
            return []
        detector = None
        if set(labelled.labels) - {JUNK}:
            with warnings.catch_warnings():  # They are about thresholds, which nothing here uses.
                warnings.simplefilter("ignore", TauProbeWarning)
                detector = Detector(_SCORER, keep_strays=True, seed=self._seed).fit(labelled)
        query = Query("auto", detector)
        aside = replace(self._images[skipped], labels=[])
        batch = query.choose(
            query.assess(self._images[places]),
            self._budget,
            self._generator,
            random=self._random,
            excluded=aside if detector else Embeddings.concatenate([aside, labelled]),
        )
        one_class = not detector or len(detector.classes) < 2
        return [
            Question(int(places[p.index]), p.reason, p.predicted, p.confidence, p.picked)
            if not one_class
            else Question(int(places[p.index]), p.reason, picked=p.picked)
            for p in batch.picks
        ]

    def look_alikes(self, image: int, rows: list[Row]) -> list[int]:
        others = self._sorted(rows)[1]
        others, features = others[others != image], self._images.features
        own = self._centred(features[[image]])[0]
        cosines = torch.cat([self._centred(features[part]) @ own for part in others.split(8192)])
        return others[cosines.topk(min(_LOOK_ALIKES, len(others))).indices].tolist()

    def accuracy(self, rows: list[Row]) -> Accuracy | None:
        labelled, unlabelled = self._sorted(rows)
        pool = self._images.features[unlabelled[:: 1 + len(unlabelled) // _POOL_FOR_ACCURACY]]
        junk = torch.tensor([label == JUNK for label in labelled.labels], dtype=torch.bool)
        pool = pool[~like_junk(pool, labelled.features[junk], labelled.features[~junk])]
        curve = len(labelled) <= _CURVE_UP_TO
        return estimate_accuracy(labelled, pool, seed=self._seed, curve=curve)

    def _sorted(self, rows: list[Row]) -> tuple[Embeddings, torch.Tensor]:
        """The labelled images in the order of their labels, and the places of the others."""
        answers = dict(self._fitted)
        for row in filter(lambda row: row.label, rows):
            place = self._by_key.get(row.hash)
            if place is None and (named := self._by_key.get(row.path)) is not None:
                place = None if row.hash and self._images.hashes[named] else named
            if place is not None:
                answers[place] = row.label, row.picked
        labelled = replace(
            self._images[list(answers)],
            labels=[label for label, _ in answers.values()],
            picked=[picked for _, picked in answers.values()],
        )
        places = range(len(self.paths))
        free = [place for place in places if self._first[place] == place and place not in answers]
        return labelled, torch.tensor(free, dtype=torch.long)
