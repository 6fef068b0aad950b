"""One sitting at the page: the queue, the answers, and undoing them."""

import io
import os
import threading
import unicodedata
from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import partial

from PIL import Image

from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import require
from tau_probe.core.spellings import Spellings
from tau_probe.data.fetch import hash_or_empty, read_content, with_members
from tau_probe.data.items import Item
from tau_probe.labels.table import LabelTable, Row, row_of
from .questions import Question, Questions

_LONGEST_LABEL = 200
_LOOK_ALIKE = "look-alike"  # in `picked`, as these are no fair sample

State = dict[str, object]


@dataclass(frozen=True)
class _Step:
    queue: list[Question]  # as it was before
    classes: list[str]  # likewise, so that a mistyped class goes again
    changes: list[tuple[Row | None, Row]]  # each row before and after; none for a skip


class Session:
    """Every answer is in the table before its call returns. Calls may come from several threads."""

    def __init__(self, questions: Questions, table: LabelTable, classes: list[str]) -> None:
        self._questions, self._table = questions, table
        self._rows = table.rows()
        self._classes: list[str] = []
        for name in (*classes, *questions.classes, *(row.label for row in self._rows)):
            self._class_named(name)
        self._queue: list[Question] = []
        self._passed: set[tuple[int, str]] = set()
        self._steps: list[_Step] = []
        self._round, self._lock = 0, threading.RLock()

    def state(self) -> State:
        with self._lock:
            if not self._queue:
                self._rows = self._table.rows()
                self._queue = self._questions.next_batch(self._rows, self._passed)
                self._round += bool(self._queue)
            counts = Counter(row.label for row in self._rows if row.label)
            return {
                "question": self._described(self._queue[0]) if self._queue else None,
                "coming": [each.image for each in self._queue[1:3]],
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
        """Label the current image and some look-alikes. None skips it; "" takes its label off."""
        with self._lock:
            is_current = self._queue and self._queue[0].image == image
            require(
                is_current, "That image was answered in another tab. This one is up to date now."
            )
            question, classes, changes = self._queue[0], list(self._classes), []
            if label is None:
                self._passed.add((image, question.issue))
            else:
                require(label.strip() or question.issue, "A class needs a name.")
                for each in others:
                    self._check(each)
                changes = self._record(question, self._class_named(label), others)
            self._steps.append(_Step(self._queue, classes, changes))
            answered = others if changes else []
            self._queue = [each for each in self._queue[1:] if each.image not in answered]
            return self.state()

    def undo(self) -> State:
        with self._lock:
            require(self._steps, "There is nothing to undo.")
            step = self._steps[-1]
            with self._table.editing() as rows:
                for before, after in reversed(step.changes):
                    # A row that has been edited since is no longer ours to take back.
                    row = next((row for row in rows if row.cells() == after.cells()), None)
                    if row is not None:
                        at = rows.index(row)
                        rows[at : at + 1] = [replace(before, line=row.line)] if before else []
            self._rows, self._queue, self._classes = rows, step.queue, self._steps.pop().classes
            self._passed.discard((step.queue[0].image, step.queue[0].issue))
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
        content, reading = read_content(self._item(image)), self._questions.reading
        return reading.decode(content, partial(_as_jpeg, side), side)

    def _check(self, image: int) -> None:
        require(0 <= image < len(self._questions.paths), "There is no such image in the pool.")

    def _item(self, image: int) -> Item:
        path, content = self._questions.paths[image], self._questions.hashes[image]
        return with_members([Item(path, hash=content)])[0]

    def _class_named(self, typed: str) -> str:
        """A known class that differs only in case is that class. Any other name adds one."""
        name = Spellings()(typed.strip(), "The class") or ""
        for known in (JUNK, "", *self._classes):
            if known.casefold() == name.casefold():
                return known
        is_plain = not any(unicodedata.category(each) in ("Cc", "Cs") for each in name)
        require(
            is_plain and len(name) <= _LONGEST_LABEL,
            f"A class name is plain text of at most {_LONGEST_LABEL} characters.",
        )
        self._classes.append(name)
        return name

    def _record(
        self, asked: Question, label: str, others: list[int]
    ) -> list[tuple[Row | None, Row]]:
        changes: list[tuple[Row | None, Row]] = []
        with self._table.editing() as rows:
            for image in dict.fromkeys([asked.image, *others]):
                path = self._questions.paths[image]
                content = self._questions.hashes[image] or hash_or_empty(self._item(image))
                own = row_of([row for row in rows if row.path == path], path, content)
                before = own and replace(own)
                if own is None:
                    rows.append(own := Row(path))
                picked = asked.picked if image == asked.image else _LOOK_ALIKE
                own.label, own.hash, own.picked = label, content, own.picked or picked
                own.reviewed = " ".join(dict.fromkeys([*own.reviewed.split(), asked.issue])).strip()
                changes.append((before, replace(own)))
                for copy in rows:  # One file with two labels would stop `fit`.
                    if label and content and copy.hash == content and copy.label not in ("", label):
                        changes.append((replace(copy), replace(copy, label=label)))
                        copy.label = label
        self._rows = rows
        return changes

    def _described(self, question: Question) -> State:
        path = self._questions.paths[question.image]
        row = next((row for row in self._rows if row.path == path), None)
        label = row.label if row and question.issue else question.label
        texts = {"name": os.path.basename(path), "reason": question.reason}
        return asdict(question) | {"label": label} | {k: _shown(v) for k, v in texts.items()}


def _shown(name: str) -> str:
    """A file's name need not be UTF-8, and JSON must be."""
    return name.encode(errors="replace").decode()


def _as_jpeg(side: int, image: Image.Image) -> bytes:
    small, buffer = image.copy(), io.BytesIO()
    small.thumbnail((side, side))
    small.info.clear()
    small.save(buffer, "JPEG", quality=95, subsampling=0)
    return buffer.getvalue()
