"""One run of the labelling page: its queue of questions, the answers, and undoing them."""

import os
import threading
import unicodedata
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial

from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import require
from tau_probe.core.labels import LabelError, normalise_label, plain_text
from tau_probe.core.rows import Row
from tau_probe.core.spellings import Spellings
from tau_probe.data.fetch import hash_or_empty, read_content
from tau_probe.data.items import Item
from tau_probe.data.thumbnails import preview
from tau_probe.labels.table import LabelRow, LabelTable, find_row
from .questions import Question, Questions

_LONGEST_LABEL = 200  # characters; a round number
_LOOK_ALIKE = "look-alike"  # in `picked`, as these were not randomly sampled
_PRELOADED = 2  # how many of the next images the page fetches ahead

State = dict[str, object]
_Change = tuple[LabelRow | None, LabelRow]  # a row before and after; None if it is new


@dataclass(frozen=True)
class _Step:
    queue: list[Question]  # as it was before
    classes: list[str]  # likewise, so that a mistyped class goes again
    changes: list[_Change]  # none for a skip


class Session:
    """Every answer is in the table before its call returns. Calls may come from several threads."""

    def __init__(self, questions: Questions, table: LabelTable, classes: list[str]) -> None:
        self._questions, self._table = questions, table
        self._rows = table.rows()
        self._classes: list[str] = []
        for name in classes:
            self._class_named(name)
        for name in questions.classes:
            with suppress(LabelError):  # An older probe may hold a class that no label can name.
                self._class_named(plain_text(name))
        for row in self._rows:
            self._class_named(row.label or "")
        self._queue: list[Question] = []
        self._skipped: set[tuple[int, str]] = set()
        self._steps: list[_Step] = []
        self._round, self._lock = 0, threading.RLock()

    def state(self) -> State:
        with self._lock:
            if not self._queue:
                self._rows = self._table.rows()
                self._queue = self._questions.next_batch(self._rows, self._skipped)
                self._round += bool(self._queue)
            counts = Counter(row.label for row in self._rows if row.label)
            return {
                "question": self._described(self._queue[0]) if self._queue else None,
                "coming": [each.image for each in self._queue[1 : 1 + _PRELOADED]],
                "left": len(self._queue),
                "round": self._round,
                "classes": [[name, counts[name]] for name in self._classes],
                "junk": counts[JUNK],
                "labels": counts.total(),
                "table": _shown(str(self._table.path)),
                "can_undo": bool(self._steps),
                "is_review": self._questions.is_review,
            }

    def answer(self, image: int, label: str | None, others: list[int]) -> State:
        """Label the current image and some look-alikes. None skips it; "" takes its label off.

        Of a group, only `others` are labelled.
        """
        with self._lock:
            is_current = self._queue and self._queue[0].image == image
            require(
                is_current, "That image was answered in another tab. This one is up to date now."
            )
            question, classes, changes = self._queue[0], list(self._classes), []
            if label is None:
                self._skipped.add((image, question.issue))
            else:
                is_named = normalise_label(label, "The class") or (
                    question.issue and not label.strip()
                )
                require(is_named, "A class needs a name, and -1 means no label.")
                for each in others:
                    self._check(each)
                if question.members:
                    is_part = others and set(others) <= set(question.members)
                    require(is_part, "Choose one or more of the group's images.")
                changes = self._record(question, self._class_named(label), others)
            self._steps.append(_Step(self._queue, classes, changes))
            answered = others if changes else []
            self._queue = [each for each in self._queue[1:] if each.image not in answered]
            if question.members:  # The rest of the group comes next.
                self._queue = []
            return self.state()

    def undo(self) -> State:
        with self._lock:
            require(self._steps, "There is nothing to undo.")
            step = self._steps[-1]
            with self._table.editing() as rows:
                for before, after in reversed(step.changes):
                    # A row that has been edited since is no longer ours to take back.
                    at = next((n for n, r in enumerate(rows) if r.cells() == after.cells()), None)
                    if at is None:
                        continue
                    if before is None:
                        del rows[at]
                    else:
                        rows[at] = replace(before, line=rows[at].line)
            self._rows, self._queue, self._classes = rows, step.queue, self._steps.pop().classes
            self._skipped.discard((step.queue[0].image, step.queue[0].issue))
            return self.state()

    def look_alikes(self, image: int) -> list[int]:
        self._check(image)
        return self._questions.look_alikes(image, self._rows)

    def accuracy(self) -> State | None:
        found = self._questions.accuracy(self._rows)
        return asdict(found) if found else None

    def picture(self, image: int, side: int) -> bytes:
        """As the backbone reads it, in a format that any browser shows."""
        self._check(image)
        content, preprocessing = read_content(self._item(image)), self._questions.preprocessing
        return preprocessing.decode(content, partial(preview, side=side), side)

    def _check(self, image: int) -> None:
        require(0 <= image < len(self._questions.pool), "There is no such image in the pool.")

    def _item(self, image: int) -> Item:
        pool = self._questions.pool
        return Item(pool.paths[image], hash=pool.hashes[image])

    def _class_named(self, typed: str) -> str:
        """A known class that differs only in case is that class. Any other name adds one."""
        name = Spellings()(typed, "The class") or ""
        for known in (JUNK, "", *self._classes):
            if known.casefold() == name.casefold():
                return known
        is_plain = not any(unicodedata.category(each) in ("Cc", "Cs") for each in typed.strip())
        require(
            is_plain and len(name) <= _LONGEST_LABEL,
            f"A class name is plain text of at most {_LONGEST_LABEL} characters.",
        )
        self._classes.append(name)
        return name

    def _record(self, asked: Question, label: str, others: list[int]) -> list[_Change]:
        changes: list[_Change] = []
        with self._table.editing() as rows:
            for number in dict.fromkeys(others if asked.members else [asked.image, *others]):
                was_asked = number == asked.image or asked.members
                image = self._questions.pool.row(number)
                image = replace(
                    image,
                    label=label or None,
                    picked=asked.picked if was_asked else _LOOK_ALIKE,
                    hash=image.hash or hash_or_empty(self._item(number)),
                )
                changes.append(_set_label(rows, image, asked.issue))
                changes += _relabel_copies(rows, image)
        self._rows = rows
        return changes

    def _described(self, question: Question) -> State:
        path = self._questions.pool.paths[question.image]
        row = next((row for row in self._rows if row.path == path), None)
        is_finding = question.issue and not question.members
        label = (row.label or "") if row and is_finding else question.label
        texts = {"name": os.path.basename(path), "reason": question.reason}
        return asdict(question) | {"label": label} | {k: _shown(v) for k, v in texts.items()}


def _set_label(rows: list[LabelRow], image: Row, issue: str) -> _Change:
    """Give the image's row its label, and mark `issue` as reviewed. A missing row is added."""
    at_path = [place for place, row in enumerate(rows) if row.path == image.path]
    place = find_row(rows, at_path, image)
    before = None if place is None else rows[place]
    row = (before or LabelRow(image.path)).with_metadata_from(image)
    reviewed = row.reviewed.split()
    if issue and issue not in reviewed:
        reviewed.append(issue)
    after = replace(
        row,
        label=image.label,
        hash=image.hash,
        picked=row.picked or image.picked,
        reviewed=" ".join(reviewed),
    )
    if place is None:
        rows.append(after)
    else:
        rows[place] = after
    return before, after


def _relabel_copies(rows: list[LabelRow], image: Row) -> list[_Change]:
    """Give labelled copies of the image its label, since one file with two would stop `fit`."""
    changes: list[_Change] = []
    if image.label and image.hash:
        for place, row in enumerate(rows):
            if row.hash == image.hash and row.label not in (None, image.label):
                rows[place] = replace(row, label=image.label)
                changes.append((row, rows[place]))
    return changes


def _shown(name: str) -> str:
    """A file's name need not be UTF-8, and JSON must be."""
    return name.encode(errors="replace").decode()
