"""What the page asks, and where its questions come from."""

from collections.abc import Collection
from dataclasses import dataclass

from tau_probe.active.accuracy import Accuracy
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.rows import Rows
from tau_probe.labels.table import LabelRow
from .verdicts import Verdict


@dataclass(frozen=True)
class Card:
    """One image of a question about an audit's findings."""

    image: int
    labels: tuple[str, ...] = ()  # two, if the table lists it under both
    findings: tuple[str, ...] = ()
    size: str = ""
    is_chosen: bool | None = None  # whether it is to stay; None if it is only there to compare


@dataclass(frozen=True)
class Question:
    image: int  # its place in the pool, which is all that the browser ever names
    reason: str = ""
    suggested: str | None = None  # a class, or "" to take the image out
    confidence: float | None = None
    picked: str = ""
    members: tuple[int, ...] = ()  # of a group or a set of copies, which are answered together
    cards: tuple[Card, ...] = ()


@dataclass(frozen=True)
class Progress:
    """Counts of questions. The long shots are no part of `total` until they are asked for."""

    total: int
    left: int
    skipped: int
    long_shots: int = 0


class Questions:
    """A pool of images, and what to ask about them next. `rows` are always the label table's."""

    kind: str
    pool: Rows  # with absolute paths
    classes: list[str]  # those known from elsewhere than the label table
    preprocessing: Preprocessing

    def next_batch(self, rows: list[LabelRow], skipped: Collection[int]) -> list[Question]:
        raise NotImplementedError

    def verdicts(
        self, asked: Question, label: str | None, chosen: list[int], rows: list[LabelRow]
    ) -> list[Verdict]:
        """What an answer means for each image. A `label` of None keeps the labels as they are."""
        raise NotImplementedError

    def still_open(
        self, queue: list[Question], rows: list[LabelRow], skipped: Collection[int]
    ) -> list[Question]:
        """The queue once the table has changed. Its first question stays first, if it is open."""
        first = queue[0].image if queue else None
        return sorted(self.next_batch(rows, skipped), key=lambda each: each.image != first)

    def in_full(self, question: Question, rows: list[LabelRow]) -> Question:
        """With whatever is too slow to work out before its turn."""
        return question

    def progress(self, rows: list[LabelRow], skipped: Collection[int]) -> Progress:
        unsettled = [each.image for each in self.next_batch(rows, ())]
        set_aside = sum(image in skipped for image in unsettled)
        total = max(len(self.next_batch([], ())), len(unsettled))
        return Progress(total, len(unsettled) - set_aside, set_aside)

    def fixed_classes(self, rows: list[LabelRow]) -> set[str]:
        """Those of a probe's images outside the table, which renaming would not reach."""
        return set()

    def include_long_shots(self) -> None:
        pass

    def look_alikes(self, image: int, rows: list[LabelRow]) -> list[int]:
        return []

    def accuracy(self, rows: list[LabelRow]) -> Accuracy | None:
        return None
