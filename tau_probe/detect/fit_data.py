"""The images given to a fit, sorted into those to fit on, the junk, and those left out."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import require
from tau_probe.core.kept_name import FLAGGED, SAMPLED
from tau_probe.core.rows import TAKEN_OUT
from .batches import FittingSet
from .classifier import Classifier
from .fitted_images import FittedImages, digests_of, rows_to_keep
from .row_checks import check_finite, distinct_rows
from .splits import randomly_sampled

NO_LABEL = "no label"


@dataclass(frozen=True)
class FitData:
    images: Embeddings  # those to fit on
    known: FittingSet  # the same rows, as a scorer sees them
    sources: Tensor  # for the same rows, as in `FittedImages`
    classes: list[str]
    junk: Embeddings
    fitted_images: FittedImages
    left_out: dict[str, int]  # how many, by reason

    @classmethod
    def of(cls, given: Embeddings, seed: int, sources: Tensor | None = None) -> "FitData":
        """Without `sources`, the images that were picked from a pool are a second one."""
        check_finite(given)
        if sources is None:
            sources = torch.tensor([bool(picked) for picked in given.picked]).long()
        labels = given.labels
        # Left out first, or a copy that was taken out would stand for the one that was kept.
        live = [row for row, by in enumerate(given.picked) if labels[row] or by != TAKEN_OUT]
        distinct = [live[place] for place in distinct_rows(given.rows[live])]
        classes = sorted({label for label in labels if label and label != JUNK})
        junk = [row for row in distinct if labels[row] == JUNK]
        rows = [row for row in distinct if labels[row] != JUNK]
        # What a service kept may be anything, so it is never known without a label.
        rows = [row for row in rows if labels[row] or given.picked[row] not in (FLAGGED, SAMPLED)]
        if classes:
            # An unlabelled image counts as known, but for a pick: nobody has vouched for it yet.
            rows = [row for row in rows if labels[row] or not given.picked[row]]
        require(rows, "There are no images to fit on" + (" but junk." if junk else "."))
        left_out = {
            "copy of another image": len(live) - len(distinct),
            NO_LABEL: len(given) - len(live) + len(distinct) - len(rows) - len(junk),
            JUNK: len(junk),
        }

        images = given if len(rows) == len(given) else given[rows]  # A copy doubles the memory.
        number = {name: index for index, name in enumerate(classes)}
        targets = torch.tensor([number.get(label or "", 0) for label in images.labels])
        known = FittingSet(images.outputs, targets, len(classes), seed)
        if classes and None in images.labels:
            known = _with_guesses(known, torch.tensor([not label for label in images.labels]))

        identities, limit = given.identities(), rows_to_keep(given)
        sampled = [rows[place] for place in known.sample(max(limit, len(classes))).tolist()]
        kept = sampled + junk[:limit]
        remembered = FittedImages(
            digests_of([identities[row] for row in rows + junk]),
            given[kept].pooled(),
            sources=sources[kept],
        )
        counts = {reason: count for reason, count in left_out.items() if count}
        return cls(images, known, sources[rows], classes, given[junk], remembered, counts)

    @property
    def is_random(self) -> Tensor:
        return randomly_sampled(self.images.picked)

    def class_counts(self) -> dict[str, int]:
        if not self.classes:
            return {}
        counts = self.known.targets[self.known.is_labelled].bincount()
        return dict(zip(self.classes, counts.tolist(), strict=True))


def _with_guesses(known: FittingSet, unlabelled: Tensor) -> FittingSet:
    """Scorers need a class for every image, so an unlabelled one gets its likeliest."""
    classifier = Classifier().fit(known.take(~unlabelled))
    targets = torch.where(unlabelled, classifier(known.features).argmax(1), known.targets)
    return replace(known, targets=targets, guessed=unlabelled)
