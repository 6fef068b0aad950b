"""Finding a change of look that the known classes share, and undoing it.

A new camera moves every class the same way, and the classes keep their places relative to each
other. New classes lie in different directions, or do not line up with the known ones.
"""

from statistics import median_low
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.ranks import rows_by_group
from tau_probe.detect.batches import Batch
from .folds import Fold
from .graph import Links
from .known_images import KnownImages

_MIN_TYPICAL = 3  # images of a class
_BEYOND_CHANCE = 1.5  # times
_MAX_CLASSES = 10  # to take the evidence from
_PRESENT = 0.75  # A class is in the pool if it has this share of the second best one's cosine.
_FAMILIAR = 0.3  # a quantile, low enough to pass over new classes
_MUCH_LOWER = 0.5  # Fitting to the typical images gains up to half of this by itself.
_ROUNDS = 2  # of estimating the displacement again


class Match(NamedTuple):
    """How well some images line up with the known classes, once a displacement is taken off.

    Attributes:
        typical: For each class that is present, the rows that are most clearly of it.
        cosine: Their mean cosine to the class, for the second best class.
        median_cosine: The same for the median class, of all the known ones.
        agreement: The median cosine between two of these classes' displacements.
    """

    typical: dict[int, Tensor]
    cosine: float
    median_cosine: float
    agreement: float


class Displacement:
    """A vector for each output, from the known images to some others."""

    def __init__(self, known: KnownImages, fold: Fold, images: Batch, by_chance: float) -> None:
        """It starts as the difference of the means. `by_chance` images may be false alarms."""
        self._fold, self._images = fold, images
        outputs, kinds = known.fitting.outputs, rows_by_group(known.kinds)
        self._lengths = {name: value.norm(dim=1).mean() for name, value in outputs.items()}
        self._means = {name: _means(value, kinds) for name, value in outputs.items()}
        self._vectors = {
            name: F.normalize(images[name]).mean(0) - means.mean(0)
            for name, means in self._means.items()
        }
        self._directions = fold.directions
        # False alarms line up with their classes too, so a class needs more images than those.
        self._fewest = max(int(_BEYOND_CHANCE * by_chance / len(kinds)), _MIN_TYPICAL)

    def undone(self, batch: Batch) -> Batch:
        """The images, as they would have been without it."""
        moved = {name: F.normalize(batch[name]) - vector for name, vector in self._vectors.items()}
        return Batch({name: F.normalize(v) * self._lengths[name] for name, v in moved.items()})

    def match(self) -> Match | None:
        """None unless two classes show, as one cannot be told from a new class."""
        unit = self._fold.embed(self.undone(self._images))
        links = Links((unit @ unit.T).fill_diagonal_(-torch.inf))
        best, kinds = links.smooth(unit @ self._directions.T).max(1)
        # Half of an even share of the images, so that new classes among them are passed over.
        count = max(len(unit) // (2 * len(self._directions)), self._fewest)
        typical = {
            int(kinds[rows[0]]): rows[best[rows].argsort(descending=True)[:count]]
            for rows in rows_by_group(kinds)
            if len(rows) >= self._fewest
        }
        if len(typical) < 2:
            return None
        levels = {kind: float(best[rows].mean()) for kind, rows in typical.items()}
        ranked = sorted(levels, key=levels.__getitem__, reverse=True)
        second = levels[ranked[1]]
        present = ranked[:2] + [kind for kind in ranked[2:] if levels[kind] >= _PRESENT * second]
        typical = {kind: typical[kind] for kind in present}
        median = median_low(levels.get(kind, 0.0) for kind in range(len(self._directions)))
        agreement = self._agreement(dict(list(typical.items())[:_MAX_CLASSES]))
        return Match(typical, second, median, agreement)

    def refine(self, match: Match) -> None:
        """Estimate it from the typical images alone, unless the difference of the means will do.

        That is steadier, but it takes a missing class, or a mass of junk, for a move.
        """
        first_score, first_vectors = self._low_score(), self._vectors
        for _ in range(_ROUNDS):
            kinds, rows = list(match.typical), list(match.typical.values())
            self._vectors = {
                name: (_means(self._images[name], rows) - means[kinds]).mean(0)
                for name, means in self._means.items()
            }
            match = self.match() or match
        if first_score - self._low_score() < _MUCH_LOWER:
            self._vectors = first_vectors

    def _low_score(self) -> float:
        """That of the more familiar images without it, in the held-out images' deviations."""
        scores = self._fold.score(self.undone(self._images))
        spread = self._fold.score(self._fold.held).std().clamp(min=1e-4)
        return float(scores.quantile(_FAMILIAR) / spread)

    def _agreement(self, typical: dict[int, Tensor]) -> float:
        kinds, rows = list(typical), list(typical.values())
        after = Batch({name: _means(self._images[name], rows) for name in self._means})
        before = Batch({name: means[kinds] for name, means in self._means.items()})
        moves = self._fold.whiten(after) - self._fold.whiten(before)
        # Unfamiliar images of any sort fall between the classes. That is no shared move.
        between = torch.linalg.qr(self._directions[kinds].T).Q
        moves = F.normalize(moves - moves @ between @ between.T)
        first, second = torch.triu_indices(len(kinds), len(kinds), 1)
        return float((moves[first] * moves[second]).sum(1).median())


def _means(values: Tensor, sets: list[Tensor]) -> Tensor:
    return torch.stack([F.normalize(values[rows]).mean(0) for rows in sets])
