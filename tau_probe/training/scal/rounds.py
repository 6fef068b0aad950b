"""One run, a round at a time. Every step is on disk before the next starts, so any can resume."""

import time
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tau_probe.active.bald import encoder_for
from tau_probe.active.query import Query
from tau_probe.active.strategies import STRATEGIES, Random
from tau_probe.backbones.adapters.trained import EncoderNetwork
from tau_probe.core import metrics
from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import require, warn
from tau_probe.core.rows import Rows
from tau_probe.core.seeds import derived_seed, seeded
from tau_probe.data.items import Item, absolute
from tau_probe.data.tables.items import table_items
from tau_probe.detect.row_checks import distinct_rows
from tau_probe.detect.splits import still_withheld, withhold_from_batch
from tau_probe.encode.encoder import Encoder
from tau_probe.labels.batches import write_answered_batch, write_batch
from tau_probe.labels.records import Selected
from tau_probe.probe.probe import Probe, save_probe
from tau_probe.probe.replacement import SCAL
from tau_probe.training import distributed
from tau_probe.training.image_set import AnySet, check_calibration, with_clips_as_groups
from tau_probe.training.trainer import Trainer
from .assessment import Assessment
from .pool import Pool
from .run_folder import Run, offered, read_run, round_table, write_map, write_run


def _clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


@dataclass
class Rounds:
    """Under torchrun, every process trains, and the first does everything else."""

    run: Run
    trainer: Trainer
    pool: Pool
    assessment: Assessment
    calibration: AnySet | None
    alpha: float
    format: str

    def __post_init__(self) -> None:
        trainer = self.trainer
        if (scorer := STRATEGIES.build(trainer.recipe.strategy).scorer) is not None:
            trainer.scorers = list(dict.fromkeys([*trainer.scorers, scorer]))

    def finish(self) -> Run:
        """Go on until the last round, the end of the pool, or a batch that needs labels."""
        while (number := len(self.run.rounds) + 1) <= self.trainer.recipe.rounds:
            table = round_table(self.run, number)
            if not distributed.from_leader(lambda: table.exists() or self._ask(number)):  # noqa: B023
                warn(f"The pool has no images left, so the run ends after round {number - 1}.")
                break
            self.run = read_run(self.run.folder)
            if not any(item.label for item in table_items(table, labelled=True)):
                return replace(self.run, waiting=table)
            self._learn(number, offered(self.run, number))
            self.run = read_run(self.run.folder)
        return self.run

    def _ask(self, number: int) -> bool:
        recipe, seed = self.trainer.recipe, derived_seed(self.run.seed, number)
        earlier = offered(self.run, number - 1)
        earlier_images = self.trainer.load(earlier)
        candidates, groups = self._candidates(earlier, earlier_images, seed)
        if not len(candidates):
            require(number != 1, "The pool has no readable images besides the test images.")
            return False
        budget = min(recipe.budget, len(candidates))
        withheld = 0 if self.calibration else round(recipe.withhold * budget)
        times: dict[str, float | None] = {"seconds": None}
        classes = []
        if number == 1:  # There is no model yet, and the subset is in random order.
            picks = [
                Selected.of(candidates.about, row, rank=row + 1, picked="random", reason="random")
                for row in range(budget)
            ]
        else:
            probe = self._latest()
            classes = probe.classes
            picks, times = self._query(probe, candidates, budget, withheld, seed)
        batch = candidates.about[[pick.index for pick in picks]]
        batch = batch.replace(
            label=[], picked=[pick.picked for pick in picks], group=map(groups.get, batch.hashes)
        )
        trained = {groups[content] for content in earlier_images.about.hashes}
        held = withhold_from_batch(batch, withheld, trained)
        self.run.queries[number - 1 :] = [{**times, "withheld": batch[held].hashes}]
        write_run(self.run)
        table = round_table(self.run, number)
        if self.format != "csv" and not table.with_suffix("").exists():
            write_batch(
                picks, classes, table.with_suffix(""), self.format, suggest=False, root=None
            )
        write_answered_batch(picks, [self.pool.answer(pick.path) for pick in picks], table)
        return True

    def _candidates(
        self, earlier: list[Item], earlier_images: AnySet, seed: int
    ) -> tuple[AnySet, dict[str, str]]:
        """A random subset of the pool, less what was offered, is tested on or calibrates.

        With it comes the group or clip of each of those and of the earlier images, by hash.
        """
        recipe = self.trainer.recipe
        asked = {absolute(item.path) for item in earlier}
        subset = self.trainer.load(self.pool.subset(max(recipe.subset, recipe.budget), asked, seed))
        reserved = filter(None, (earlier_images, self.assessment.test, self.calibration))
        taken = {content for images in reserved for content in images.about.hashes}
        unlabelled = replace(earlier_images, about=earlier_images.about.replace(label=[]))
        both = with_clips_as_groups(unlabelled, subset)
        groups = dict(zip(both.hashes, both.groups, strict=True))
        # To train on one more image of a withheld group would cost that whole group.
        closed = {groups.get(content) for content in self._withheld()} - {""}
        hashes = subset.about.hashes
        open_rows = [
            row
            for row in distinct_rows(subset.about)
            if hashes[row] not in taken and groups[hashes[row]] not in closed
        ]
        return subset[open_rows], groups

    def _withheld(self) -> set[str]:
        return {content for query in self.run.queries for content in query["withheld"]}

    def _query(
        self, probe: Probe, candidates: AnySet, budget: int, random: int, seed: int
    ) -> tuple[list[Selected], dict[str, float | None]]:
        query, encoder = self._query_and_encoder(probe)
        if encoder.head is None:
            encoder.runner()  # Loading the weights is no part of the query's time.
        with seeded(encoder.runtime.torch_device(), seed):
            started = _clocks()
            pool = query.assess(candidates.embed(encoder))
            if isinstance(query.strategy, Random):  # It reads the features only for the map.
                started = _clocks()
            batch = query.choose(pool, budget, torch.Generator().manual_seed(seed), random=random)
            seconds, cpu_seconds = (_clocks() - started).tolist()
        write_map(self.run, query.map_of(batch, pool))
        return batch.picks, {"seconds": seconds, "cpu_seconds": cpu_seconds}

    def _learn(self, number: int, rows: list[Item]) -> None:
        if blank := sum(not item.label for item in rows):
            warn(f"{blank:,} images have no label yet. Any that you add join the next round.")
        images = self.trainer.load([item for item in rows if item.label])
        images = images[distinct_rows(images.about)]
        training, withheld = self._split(images)
        recipe, start = self.trainer.recipe, None
        if recipe.warm_start and number > 1:
            encoder = self._latest().encoder
            assert encoder is not None
            start = encoder.head or encoder.backbone().network
        assert start is None or isinstance(start, EncoderNetwork)
        seed = derived_seed(self.run.seed, number) % 2**31
        checkpoint = self.run.folder / f".checkpoint-{number:02d}"
        title = f"Round {number} of {recipe.rounds}"
        network, history = self.trainer.train(training, seed, checkpoint, start, title)

        def record() -> None:
            probe = self.trainer.fit_probe(
                network, training, withheld, self.alpha, seed, len(history)
            )
            query, encoder = self._query_and_encoder(probe)
            with seeded(encoder.runtime.torch_device(), seed):
                measured = self.assessment.record(probe, query, encoder)
            save_probe(probe, self.run.folder / "probe", training=SCAL)
            self.run.rounds.append(
                {
                    "round": number,
                    "labels": len(images),
                    "loss": history[-1]["loss"],
                    "sampling_bias": self._sampling_bias(images.about),
                    "query_seconds": self._asked(number).get("seconds"),
                    "query_cpu_seconds": self._asked(number).get("cpu_seconds"),
                    **measured,
                }
            )
            write_run(self.run)
            checkpoint.unlink(missing_ok=True)

        distributed.from_leader(record)

    def _split(self, images: AnySet) -> tuple[AnySet, AnySet | None]:
        if self.calibration:
            check_calibration(images, self.calibration)
            return images, self.calibration
        held = still_withheld(images.about, self._withheld())
        # An image that is trained on once can never calibrate.
        trained = set(images.about[~held].hashes)
        for query in self.run.queries:
            query["withheld"] = [each for each in query["withheld"] if each not in trained]
        return images[np.flatnonzero(~held)], images[np.flatnonzero(held)] if held.any() else None

    def _asked(self, number: int) -> dict[str, Any]:
        return self.run.queries[number - 1] if number <= len(self.run.queries) else {}

    def _sampling_bias(self, labelled: Rows) -> float:
        counts = Counter(label for label in labelled.labels if label and label != JUNK)
        return metrics.sampling_bias(np.array([counts[c] for c in {*counts, *self.pool.classes}]))

    def _latest(self) -> Probe:
        runtime = self.trainer.runtime
        folder = self.run.folder / "probe"
        return Probe.load(folder, device=runtime.device, precision=runtime.precision)

    def _query_and_encoder(self, probe: Probe) -> tuple[Query, Encoder]:
        recipe = self.trainer.recipe
        query = Query(recipe.strategy, probe.detector.model)
        encoder = encoder_for(
            probe.encoder, probe.detector.model, query.strategy, recipe.bald_passes
        )
        assert encoder is not None
        return query, encoder
