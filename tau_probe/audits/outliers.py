"""The audit's outliers: images that are far from their neighbours, or close to no class.

A few outliers of one kind are each other's nearest neighbours. So the oddest images are first
trimmed from the references, and every image is then measured against the rest. Nothing is random.

Scores are in robust standard deviations above the median. The settings were chosen on the image
sets of docs/benchmarks/audit.md.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.linear_algebra import centred_on
from tau_probe.core.neighbours import mean_similarity, nearest, product_blocks
from tau_probe.core.ranks import rank_within, rows_by_group

MIN_IMAGES = 40  # With fewer, the spread of the distances is too uncertain.

# A few more images are soon reviewed in a small set, so the cut-off rises with a set's size.
_SMALL_SET = 250
_FIRST_CUTOFF, _CUTOFF_PER_DOUBLING, _LAST_CUTOFF = 1.7, 0.25, 2.2
_COSINE_CUTOFF = 1.5  # lower, as these scores have a short tail
_BULK_CUTOFF = 2.8
_NEIGHBOURS = 3
_COMPANIONS = 5  # the neighbours that must lean to no class as well
# The bulk is the neighbours between these shares of the set. A larger cluster counts as known.
_BULK_START, _BULK_END = 0.04, 0.06
_TRIMMED_SHARE = 0.08  # a margin above _BULK_START
_MAX_CLASS_SHARE = 0.3  # Outliers are assumed to be a minority of any class.
# If most images are this many times as far from the bulk as from their neighbours, the set is made
# of small clusters, and trimming would turn some of those into outliers.
_CLUSTERED = 1.5
_MIN_CLASSES = 4  # With fewer, an image that is close to no class is often just between two.
_SMALL_CLASS = 0.5  # of the size of the median image's class
_MAX_REFERENCES = 4000  # a bound on time


def stray_severity(features: Tensor, rows: Tensor, targets: Tensor | None) -> Tensor:
    """For each row, a value under 1 that is 0.5 at the cut-off for a stray, and 0.6 at twice it.

    `targets` are the classes of `rows`, numbered with no gaps.
    """
    classes = torch.zeros_like(rows) if targets is None else targets
    search = _Search(features, rows, classes)
    everything, references = torch.arange(len(rows)), search.references

    to_bulk = search.to_bulk(references, references)
    to_neighbours = search.distances(references, references)[0]
    if to_bulk.median() > _CLUSTERED * to_neighbours.median():
        by_bulk = _deviations(search.to_bulk(everything, references)) / _BULK_CUTOFF
        # A rare class is itself a small cluster, far from the bulk.
        by_bulk[classes.bincount()[classes] < _BULK_END * len(rows)] = 0
        ratio = search.ratios(everything, references).maximum(by_bulk)
    else:
        oddness = search.ratios(references, references)
        oddness = oddness.maximum(_deviations(to_bulk) / search.cutoff)
        kept = references[~_oddest(oddness, classes[references])]
        # The first trim exposes the rest of a cluster, which the second takes.
        kept = references[~_oddest(search.ratios(references, kept), classes[references])]
        ratio = search.ratios(everything, kept)
    ratio = _allowing_for_small_classes(ratio, classes).clamp(min=0)
    return (ratio + 1) / (ratio + 3)


class _Search:
    """Queries and references are indices into `rows`. No image is its own reference."""

    def __init__(self, features: Tensor, rows: Tensor, classes: Tensor) -> None:
        self._features, self._rows, self._classes = features, rows, classes
        spaced = torch.linspace(0, len(rows) - 1, min(len(rows), _MAX_REFERENCES)).round().long()
        self.references = classes.argsort(stable=True)[spaced]
        doublings = max(math.log2(len(rows) / _SMALL_SET), 0)
        self.cutoff = min(_FIRST_CUTOFF + _CUTOFF_PER_DOUBLING * doublings, _LAST_CUTOFF)

    def ratios(self, queries: Tensor, kept: Tensor) -> Tensor:
        """Each query's higher score over its cut-off: by distance, or by its nearest class."""
        to_any, to_own_class = self.distances(queries, kept)
        ratio = _deviations(_deviations(to_any) + _deviations(to_own_class)) / self.cutoff
        if len(self._classes[kept].unique()) < _MIN_CLASSES:
            return ratio
        # A hard image of a known class leans to none either, but its neighbours do.
        classless = torch.zeros(len(self._rows))
        classless[queries] = _deviations(-self._class_cosine(queries, kept))
        found = nearest(queries, self._unit(self.references), _COMPANIONS + 1, self._unit)
        of_neighbours = classless[self.references[found.rows[:, 1:]]].mean(1)
        return ratio.maximum(classless[queries].minimum(of_neighbours) / _COSINE_CUTOFF)

    def distances(self, queries: Tensor, references: Tensor) -> Tensor:
        """[2, queries]: to the nearest references, and to the nearest of the query's own class."""
        found = torch.empty(2, len(queries))
        for block, cosines in product_blocks(queries, self._unit(references), self._unit):
            part = queries[block, None]
            cosines.masked_fill_(part == references, -torch.inf)
            to_any = _distance(cosines.topk(_NEIGHBOURS).values).mean(1)
            cosines.masked_fill_(self._classes[part] != self._classes[references], -torch.inf)
            to_own_class = _distance(cosines.topk(_NEIGHBOURS).values).mean(1)
            found[0, block] = to_any
            found[1, block] = torch.where(to_own_class.isfinite(), to_own_class, to_any)
        return found

    def to_bulk(self, queries: Tensor, references: Tensor) -> Tensor:
        first = math.ceil(_BULK_START * len(references))
        last = max(math.ceil(_BULK_END * len(references)), first + _NEIGHBOURS - 1)
        bank = self._unit(references)
        return _distance(mean_similarity(queries, bank, range(first, last + 1), self._unit))

    def _class_cosine(self, queries: Tensor, references: Tensor) -> Tensor:
        """The highest mean cosine to a class. Featureless images lie near the centre of the data,
        where they have close neighbours, but lean towards no class.
        """
        unit, classes = self._unit(references), self._classes[references]
        centred = centred_on(unit)
        sizes = classes.bincount(minlength=int(self._classes.max()) + 1)
        sums = torch.zeros(len(sizes), unit.shape[1]).index_add_(0, classes, centred(unit))
        is_reference = torch.isin(queries, references)
        found = torch.empty(len(queries))
        for block, totals in product_blocks(queries, sums, lambda part: centred(self._unit(part))):
            own = F.one_hot(self._classes[queries[block]], len(sizes)) * is_reference[block, None]
            found[block] = ((totals - own) / (sizes - own).clamp(min=1)).amax(1)
        return found

    def _unit(self, indices: Tensor) -> Tensor:
        return F.normalize(self._features[self._rows[indices]].float())


def _oddest(oddness: Tensor, classes: Tensor) -> Tensor:
    """A mask of the highest few, up to a share of each class."""
    ranked = oddness.topk(math.ceil(_TRIMMED_SHARE * len(oddness))).indices
    allowed = _MAX_CLASS_SHARE * classes.bincount()[classes[ranked]]
    mask = torch.zeros(len(oddness), dtype=torch.bool)
    mask[ranked] = rank_within(classes[ranked]) + 1 <= allowed
    return mask


def _allowing_for_small_classes(ratio: Tensor, classes: Tensor) -> Tensor:
    """A small class is covered thinly, so all its images score high. Its median is taken off."""
    small = _SMALL_CLASS * classes.bincount()[classes].median()
    for members in rows_by_group(classes):
        if len(members) < small:
            ratio[members] -= ratio[members].median().clamp(min=0)
    return ratio


def _distance(cosines: Tensor) -> Tensor:
    return (2 - 2 * cosines).clamp(min=0).sqrt()


def _deviations(values: Tensor) -> Tensor:
    """The spread is read far out, so that a set with a long tail does not have all of it listed."""
    median, upper = values.quantile(torch.tensor([0.5, 0.9]))
    return 1.28 * (values - median) / (upper - median).clamp(min=1e-6)  # 1 for a normal's spread
