"""The base class of scorers. A higher score always means more unfamiliar."""

from typing import ClassVar

from torch import Tensor

from tau_probe.core.fitted_module import FittedModule
from tau_probe.detect.batches import Batch, FittingSet

MAX_BANK_ROWS = 20_000  # The most known images that a scorer keeps. It bounds size and search time.
MIN_HELD_OUT = 4  # With fewer held-out images, their standard deviation means little.


class Scorer(FittedModule):
    """The base of every scorer: write `fit` and `forward`.

    Settings are constructor arguments of JSON types, kept as attributes of the same names. What
    `fit` learns goes in buffers. `fit` runs once for each fold and once more on every image, and
    must start afresh each time.

    A scorer that also learns from held-out images sets `tunes`, and writes `measure`, `tune` and
    `combine` in place of `forward`.

    Attributes:
        min_classes: The fewest labelled classes that it can fit on.
        wants: The backbone outputs, beside `features`, that it fits on where they exist.
        wants_views: Whether it fits on augmented views too, `known["view_features"]` [N, 2, D].
        tunes: Whether `tune` needs held-out measures.
        locates: Whether it writes `locate`, and so gives maps when it is the first scorer.
        floor: With a learned temperature, its least value. The score is then -u.

    Examples:
        >>> class Length(scorers.Scorer):
        ...     def forward(self, batch):
        ...         return batch.features.norm(dim=1)
        >>> Detector(Length()).fit(features).score([[3.0, 4.0] + [0.0] * 22]).score
        array([5.], dtype=float32)
    """

    min_classes: ClassVar[int] = 0
    wants: ClassVar[tuple[str, ...]] = ()
    wants_views: ClassVar[bool] = False
    tunes: ClassVar[bool] = False
    locates: ClassVar[bool] = False
    floor: float | None = None

    @property
    def inputs(self) -> set[str]:
        """The backbone outputs that scoring reads."""
        return {"features", *self.wants}

    def prepared(self, known: FittingSet) -> "Scorer":
        """The scorer to fit on this data. Make here any choice that all folds must share."""
        return self

    def fit(self, known: FittingSet) -> None:
        """Learn from the known images."""

    def forward(self, batch: Batch) -> Tensor:
        """Each image's score, [N]. It must not depend on the other images in the batch."""
        if type(self).measure is Scorer.measure:
            raise NotImplementedError("A scorer needs `forward`, or `measure` and `combine`.")
        return self.combine(self.measure(batch))

    def locate(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The scores, and maps [N, h, w] whose peaks are those scores; [N, 0] for no maps."""
        scores = self(batch)
        no_maps = scores[:, None][:, :0]
        return scores, no_maps

    def summary(self) -> str:
        """What fitting chose, in a line for `info`; empty if there was nothing to choose."""
        return ""

    def measure(self, batch: Batch) -> Tensor:
        """Each image's component scores, [N, ...], from what `fit` learned."""
        return self(batch)

    def tune(self, held_out: FittingSet, measures: Tensor, view_measures: Tensor | None) -> None:
        """Learn to `combine`, from the measures of images that their fit did not see."""

    def combine(self, measures: Tensor) -> Tensor:
        """The component scores as one score an image, [N]."""
        return measures
