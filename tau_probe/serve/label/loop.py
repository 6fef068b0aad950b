"""The labelling loop: fit on the labels so far, and pick a batch. Features stay in memory."""

from collections.abc import Collection
from dataclasses import replace

import torch

from tau_probe.active.accuracy import Accuracy, estimate_accuracy
from tau_probe.active.query import Query
from tau_probe.active.strategies.filters import like_junk
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import require
from tau_probe.core.labels import StoredName, plain_text
from tau_probe.core.linear_algebra import centred_on
from tau_probe.core.neighbours import best_similarity
from tau_probe.core.rows import Row, Rows
from tau_probe.data.items import absolute
from tau_probe.detect.model_fit import fit_model
from tau_probe.detect.settings import FitSettings
from tau_probe.labels.table import LabelRow
from .questions import Progress, Question, Questions
from .verdicts import Verdict

_SCORER = "knn"  # It only marks the unfamiliar images, and someone is waiting for it.
# Bounds on the wait between two answers. They are round numbers, not tuned.
_CANDIDATES = 3000  # unlabelled images that a batch is picked from
_POOL_FOR_ACCURACY = 3000  # unlabelled images that the accuracy is estimated on
_MAX_LABELS_FOR_CURVE = 3000
_LOOK_ALIKES = 23  # With the image itself, they fill the page's grid of 24.
_LOOK_ALIKE = "look-alike"  # in `picked`, as these were not randomly sampled


class Loop(Questions):
    """`elsewhere` holds labelled images outside the pool; `fitted` a probe's, with their labels."""

    kind = "loop"

    def __init__(
        self,
        pool: Embeddings,
        elsewhere: Embeddings,
        fitted: Embeddings,
        preprocessing: Preprocessing,
        *,
        budget: int,
        random_share: float,
        seed: int,
    ) -> None:
        self.pool = pool.rows.replace(path=map(absolute, pool.paths))
        self.preprocessing = preprocessing
        self.classes = []
        # An older probe's `1.0` is the class that the table calls `1`.
        fitted = fitted.labelled(label and StoredName(plain_text(label)) for label in fitted.labels)
        self._images = Embeddings.concatenate([pool, elsewhere, fitted])
        self._budget, self._random, self._seed = budget, round(random_share * budget), seed
        self._generator = torch.Generator().manual_seed(seed)
        firsts: dict[str, int] = {}
        # Copies of one file count as the first of them.
        self._first = [firsts.setdefault(k, row) for row, k in enumerate(self._images.identities())]
        paths = map(absolute, self._images.paths)
        self._by_key = dict(zip(paths, self._first, strict=True)) | firsts
        known = self._images.rows
        self._fitted = {
            self._first[row]: known.row(row)
            for row in range(len(pool) + len(elsewhere), len(known))
            if known.labels[row]
        }
        self._centred = centred_on(pool.features[:: max(1, len(pool) // _CANDIDATES)])
        self._distinct = len(set(self._first[: len(pool)]))

    def next_batch(self, rows: list[LabelRow], skipped: Collection[int]) -> list[Question]:
        labelled, unlabelled = self._split(rows)
        set_aside = torch.tensor(list(skipped), dtype=torch.long)
        unlabelled = unlabelled[~torch.isin(unlabelled, set_aside)]
        places = unlabelled[torch.randperm(len(unlabelled), generator=self._generator)]
        places = places[: max(_CANDIDATES, 2 * self._budget)]
        if not len(places):
            return []
        model = None
        if set(labelled.labels) - {JUNK}:
            settings = FitSettings(keep_strays=True, seed=self._seed)
            model = fit_model(labelled, _SCORER, settings, with_layers=True).model
        query = Query("auto", model)
        aside = replace(self._images[set_aside], labels=[])
        batch = query.choose(
            query.assess(self._images[places]),
            self._budget,
            self._generator,
            random=self._random,
            excluded=aside if model else Embeddings.concatenate([aside, labelled]),
        )
        can_suggest = model is not None and len(model.classes) > 1
        questions = []
        for pick in batch.picks:
            question = Question(int(places[pick.index]), pick.reason, picked=pick.picked)
            if can_suggest:
                question = replace(question, suggested=pick.predicted, confidence=pick.confidence)
            questions.append(question)
        return questions

    def verdicts(
        self, asked: Question, label: str | None, chosen: list[int], rows: list[LabelRow]
    ) -> list[Verdict]:
        require(label, "A class needs a name, and -1 means no label.")
        require(all(0 <= each < len(self.pool) for each in chosen), "There is no such image.")
        # One that has been answered since the page showed it keeps that answer.
        closed = {asked.image, *self._answers(rows)}
        others = [each for each in dict.fromkeys(chosen) if self._first[each] not in closed]
        verdict = Verdict(asked.image, label or "", asked.picked)
        return [verdict, *(replace(verdict, image=each, picked=_LOOK_ALIKE) for each in others)]

    def still_open(
        self, queue: list[Question], rows: list[LabelRow], skipped: Collection[int]
    ) -> list[Question]:
        answers = self._answers(rows)
        classes = {row.label for row in answers.values()}
        return [
            each if each.suggested in classes else replace(each, suggested=None, confidence=None)
            for each in queue
            if each.image not in answers
        ]

    def progress(self, rows: list[LabelRow], skipped: Collection[int]) -> Progress:
        answers = self._answers(rows)
        unanswered = self._distinct - sum(place < len(self.pool) for place in answers)
        set_aside = sum(image not in answers for image in skipped)
        return Progress(self._distinct, unanswered - set_aside, set_aside)

    def fixed_classes(self, rows: list[LabelRow]) -> set[str]:
        in_table = {self._place_of(row) for row in rows if row.label or row.is_taken_out}
        return {row.label or "" for place, row in self._fitted.items() if place not in in_table}

    def look_alikes(self, image: int, rows: list[LabelRow]) -> list[int]:
        others = self._split(rows)[1]
        others, features = others[others != image], self._images.features
        cosines = best_similarity(features, features[[image]], self._centred)[others]
        return others[cosines.topk(min(_LOOK_ALIKES, len(others))).indices].tolist()

    def accuracy(self, rows: list[LabelRow]) -> Accuracy | None:
        labelled, unlabelled = self._split(rows)
        pool = self._images[unlabelled[:: 1 + len(unlabelled) // _POOL_FOR_ACCURACY]]
        junk = torch.tensor([label == JUNK for label in labelled.labels], dtype=torch.bool)
        pool = pool[~like_junk(pool.features, labelled.features[junk], labelled.features[~junk])]
        curve = len(labelled) <= _MAX_LABELS_FOR_CURVE
        return estimate_accuracy(labelled, pool, seed=self._seed, curve=curve)

    def _split(self, rows: list[LabelRow]) -> tuple[Embeddings, torch.Tensor]:
        """The labelled images in the order of their labels, and the places of the others."""
        answers, known, given = self._answers(rows), self._images.rows, {}
        for place, row in answers.items():
            if row.label:
                image = known.row(place)
                given[place] = replace(row, path=image.path, hash=image.hash).with_metadata_from(
                    image
                )
        images, about = self._images[list(given)], Rows.of(list(given.values()))
        labelled = Embeddings.of(images.features, about, images.extras, images.backbone)
        places = range(len(self.pool))
        free = [place for place in places if self._first[place] == place and place not in answers]
        return labelled, torch.tensor(free, dtype=torch.long)

    def _answers(self, rows: list[LabelRow]) -> dict[int, Row]:
        """By place, the row that labels an image or takes it out."""
        in_table: dict[int, Row] = {}
        # A copy that was taken out does not speak for one that stays.
        for row in sorted(rows, key=lambda row: (not row.is_taken_out, bool(row.label))):
            if (place := self._place_of(row)) is not None:
                in_table.pop(place, None)
                if row.label or row.is_taken_out:
                    in_table[place] = row
        return self._fitted | in_table

    def _place_of(self, row: LabelRow) -> int | None:
        """By content. The path decides only where the row or the image has no hash."""
        if row.hash and row.hash in self._by_key:
            return self._by_key[row.hash]
        place = self._by_key.get(row.path)
        if place is not None and row.hash and self._images.hashes[place]:
            return None
        return place
