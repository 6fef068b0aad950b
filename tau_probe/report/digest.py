"""The bounded part of a pool that a report shows, gathered while the pool streams past."""

import numpy as np
import torch
from torch.nn import functional as F

from tau_probe.core.embeddings import Embeddings
from tau_probe.data.unreadable import Unreadable
from tau_probe.detect.calibration import Calibration
from tau_probe.detect.lookalikes import Grouper
from tau_probe.detect.patches.maps import Heat
from tau_probe.detect.scores import Scores
from tau_probe.encode.pipeline import Chunk

# How many rows are kept: bounds on memory.
_HIGHEST = 600  # to find groups among
_LOWEST = 24
_SAMPLE = 3000  # at random, for the histogram and the map
_GROUPS = 8  # as many as a report shows


class TopRows:
    """The rows with the largest keys so far, largest first."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._keys = np.empty(0)
        self.score, self.p_value = np.empty(0), np.empty(0)
        self.images = Embeddings.concatenate([])  # `labels` holds the predictions

    def add(self, keys: np.ndarray, score: np.ndarray, p: np.ndarray, images: Embeddings) -> None:
        if len(self._keys) == self._limit:
            better = np.flatnonzero(keys > self._keys[-1])
            keys, score, p, images = keys[better], score[better], p[better], images[better]
        if len(keys):
            order = np.argsort(-np.r_[self._keys, keys], kind="stable")[: self._limit]
            self._keys = np.r_[self._keys, keys][order]
            self.score = np.r_[self.score, score][order]
            self.p_value = np.r_[self.p_value, p][order]
            self.images = Embeddings.concatenate([self.images, images])[order]


class PoolDigest:
    def __init__(self) -> None:
        self.highest = TopRows(_HIGHEST)
        self.lowest = TopRows(_LOWEST)
        self.sample = TopRows(_SAMPLE)
        self.images = 0
        self.unreadable = Unreadable()
        self.heat: dict[str, Heat] = {}  # the maps of the highest, by content hash
        self._random = np.random.default_rng(0)

    def add(self, scores: Scores, chunk: Chunk) -> None:
        self.images += len(scores)
        self.unreadable.leave_out(scores.path, scores.error)
        embedded = np.flatnonzero([not error for error in chunk.errors])
        usable = np.flatnonzero(~np.isnan(scores.score[embedded]))
        rows, part = embedded[usable], chunk.embeddings
        images = Embeddings(
            F.normalize(part.features[torch.from_numpy(usable)]),
            paths=[part.paths[i] for i in usable],
            # With one class, "predicted good" under a faulty part would mislead.
            labels=[scores.label[i] for i in rows] if len(scores.classes) > 1 else [],
            hashes=[part.hashes[i] for i in usable],
        )
        score, p_value = scores.score[rows], scores.p_value[rows]
        self.highest.add(score, score, p_value, images)
        if any(scores.heat):
            new = {key: scores.heat[i] for key, i in zip(images.hashes, rows, strict=True)}
            kept = ((key, self.heat.get(key) or new[key]) for key in self.highest.images.hashes)
            self.heat = {key: heat for key, heat in kept if heat}
        self.lowest.add(-score, score, p_value, images)
        self.sample.add(self._random.random(len(rows)), score, p_value, images)


def flagged_groups(
    digest: PoolDigest, calibration: Calibration, alpha: float | None, known: torch.Tensor
) -> tuple[Grouper, dict[int, np.ndarray]]:
    """The groups among the flagged of `digest.highest`, and the largest ones' rows, by number."""
    flagged = np.flatnonzero(calibration.flags(digest.highest.p_value, alpha))
    features = digest.highest.images.features[flagged]
    grouper = Grouper(features, known)
    numbers = grouper(features).numpy()
    return grouper, {n: flagged[numbers == n] for n in range(1, min(len(grouper), _GROUPS) + 1)}
