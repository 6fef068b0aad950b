"""What the page asks, and where its questions come from."""

from collections.abc import Collection
from dataclasses import dataclass

from tau_probe.active.accuracy import Accuracy
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.rows import Rows
from tau_probe.labels.table import LabelRow


@dataclass(frozen=True)
class Question:
    image: int  # its place in the pool, which is all that the browser ever names
    reason: str
    suggested: str | None = None
    confidence: float | None = None
    picked: str = ""
    # The rest are for a review.
    issue: str = ""
    label: str | None = None
    related: int | None = None
    members: tuple[int, ...] = ()  # of a group, which are all shown, and answered together


class Questions:
    """A pool of images, and what to ask about them next."""

    pool: Rows  # with absolute paths
    classes: list[str]  # those known from elsewhere than the label table
    preprocessing: Preprocessing
    is_review = False

    def next_batch(
        self, rows: list[LabelRow], skipped: Collection[tuple[int, str]]
    ) -> list[Question]:
        """`rows` are the label table's. `skipped` holds each skipped image, with its issue."""
        raise NotImplementedError

    def look_alikes(self, image: int, rows: list[LabelRow]) -> list[int]:
        return []

    def accuracy(self, rows: list[LabelRow]) -> Accuracy | None:
        return None
