"""One run of the labelling page: its queue of questions, the answers, and undoing them."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import count
from operator import attrgetter

from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import TauProbeError, require, some
from tau_probe.core.labels import plain_text
from tau_probe.data.fetch import read_content
from tau_probe.data.pictures import as_shown
from tau_probe.data.tables.paths import PathWriter
from tau_probe.data.thumbnails import preview
from tau_probe.labels.table import LabelRow, LabelTable
from . import verdicts
from .class_list import ClassList, checked_name
from .gallery import HISTORY, SKIPPED, TAKEN_OUT, Entry, Gallery
from .questions import Question, Questions
from .verdicts import KEPT, OUT, Change, Verdict

_PRELOADED = 2  # how many of the next images the page fetches ahead
_RECENT = 12  # answers that stay in view
_PAGE = 60  # images of the gallery at a time
_WAIT = 3.0  # seconds, for another writer of the table; someone is waiting for the next image
_ANSWER = attrgetter("path", "hash", "label", "reviewed")  # the cells that the page depends on

State = dict[str, object]


@dataclass
class _Step:
    """What it takes to undo one action."""

    changes: list[Change] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)  # of the images that it adds to the history
    asked: Question | None = None
    classes: ClassList | None = None  # as they were, if it changed them
    notice: str = ""  # what it did that nobody asked for


class Session:
    """Every answer is in the table before its call returns. Calls may come from several threads.

    The table is the record: an edit that another program makes to it is followed, never undone.
    """

    def __init__(self, questions: Questions, table: LabelTable, classes: list[str]) -> None:
        self._questions, self._table = questions, table
        self._gallery, self._classes = Gallery(questions.pool), ClassList.of(table)
        self._rows: list[LabelRow] = []
        self._queue: list[Question] = []
        self._skipped: dict[int, Question] = {}
        self._steps: dict[int, _Step] = {}
        self._numbers, self._round, self._lock = count(1), 0, threading.RLock()
        self._relative = PathWriter(table.folder)
        self._read()
        self._classes.start_with(classes)
        for name in questions.classes:
            with suppress(TauProbeError):  # An older probe may hold a class that no label can name.
                self._classes.named(plain_text(name))
        self._classes.save(table)

    def state(self) -> State:
        with self._lock:
            if self._stamp != self._table.stamp():
                self._read()
            if not self._queue:
                self._queue = self._questions.next_batch(self._rows, self._skipped)
                self._round += bool(self._queue)
            counts = Counter(row.label for row in self._rows if row.label)
            return {
                "kind": self._questions.kind,
                "question": self._described(self._queue[0]) if self._queue else None,
                "coming": [each.image for each in self._queue[1 : 1 + _PRELOADED]],
                "round": self._round,
                "progress": asdict(self._questions.progress(self._rows, self._skipped)),
                "recent": [self._listed(each) for each in self._history()[:_RECENT]],
                "classes": [name and [name, counts[name]] for name in self._classes.slots],
                "junk": counts[JUNK],
                "taken_out": sum(row.is_taken_out for row in self._rows),
                "unlabelled": sum(not (row.label or row.is_taken_out) for row in self._rows),
                "labels": counts.total(),
                "table": _shown(str(self._table.path)),
            }

    def answer(self, image: int, label: str | None, others: list[int], keep: bool = False) -> State:
        """Answer the current question with a class, with "" for none, or by `keep`. None skips it.

        `others` are the chosen look-alikes, or the chosen members of a group or a set of copies.
        """
        with self._lock:
            if label is None and not keep:
                asked = self._skipped[image] = self._current(image)
                self._queue = self._queue[1:]
                return self._done(_Step(paths=[self.path_of(image)], asked=asked))
            with self._editing() as rows:
                asked, before = self._current(image), self._classes.model_copy(deep=True)
                name = None if keep else self._class_or_none(label)
                step = self._record(rows, self._questions.verdicts(asked, name, others, rows))
            added = self._classes.slots != before.slots
            return self._done(replace(step, asked=asked, classes=before if added else None))

    def relabel(self, images: list[int], label: str | None) -> State:
        """Change earlier answers to a class. "" takes them out; None puts them back with none."""
        with self._lock:
            with self._editing() as rows:
                require(images, "Choose one or more images first.")
                name, given = self._class_or_none(label), []
                for image in dict.fromkeys(images):
                    is_out = self._gallery.entry(self.path_of(image)).status == TAKEN_OUT
                    picked = self._skipped[image].picked if image in self._skipped else ""
                    if name is not None:
                        given.append(Verdict(image, name, picked, () if name else (OUT,)))
                    elif is_out:
                        given.append(Verdict(image, "", reviewed=(KEPT,)))
                step = self._record(rows, given)
            for each in given:
                self._skipped.pop(each.image, None)
            return self._done(step)

    def add_class(self, typed: str) -> State:
        with self._lock:
            self.state()
            step = _Step(classes=self._classes.model_copy(deep=True))
            self._classes.add(typed)
            return self._done(step)

    def rename_class(self, old: str, typed: str, merge: bool = False) -> State:
        """With `merge`, the new name may be another class's. No name removes an empty class."""
        with self._lock:
            with self._editing() as rows:
                require(old in self._classes.names, f"There is no class {old} any more.")
                require(
                    old not in self._questions.fixed_classes(rows),
                    f"The probe has images of {old} that are not in {self._table.path}, and they "
                    "would keep that name. Rename the class in their data, and fit again.",
                )
                new = checked_name(typed) if typed.strip() else None
                if new and (other := self._classes.find(new)) not in (None, old):
                    require(merge, f"{other} is a class already. Merge the two instead.")
                    new = other
                step = _Step(verdicts.rename(rows, old, new or old))
                require(new or not step.changes, f"{old} has labels. Merge it, or change them.")
            step.classes = self._classes.model_copy(deep=True)
            if new != old:
                self._classes.rename(old, new)
            return self._done(step)

    def undo(self, step: int | None = None) -> State:
        """Each tab names its own last `step`, so that it never undoes another's."""
        with self._lock:
            number = max(self._steps, default=0) if step is None else step
            require(number in self._steps, "There is nothing to undo.")
            undone = self._steps[number]
            with self._editing() as rows:
                edited = verdicts.take_back(rows, undone.changes)
            del self._steps[number]
            self._classes = undone.classes or self._classes
            if undone.asked:
                self._skipped.pop(undone.asked.image, None)
                rest = [each for each in self._queue if each.image != undone.asked.image]
                self._queue = [undone.asked, *rest]
            self._follow(self._rows)
            notice = f"{edited:,} of its images had been changed since, and stay as they are."
            return self.state() | {"notice": notice * bool(edited)}

    def go_on(self, long_shots: bool) -> State:
        """To the long shots of a review, or else to the skipped images."""
        with self._lock:
            if long_shots:
                self._questions.include_long_shots()
            else:
                self._skipped.clear()
            return self.state()

    def shelf(self, status: str, label: str | None, start: int) -> State:
        """One page of the gallery."""
        with self._lock:
            self.state()
            if status in (HISTORY, SKIPPED):
                found = [each for each in self._history() if status in (HISTORY, each.status)]
            else:
                found = self._gallery.shelf(status, label)
            start = min(start, max(0, len(found) - 1)) // _PAGE * _PAGE
            images = [self._listed(each) for each in found[start : start + _PAGE]]
            return {"total": len(found), "start": start, "page": _PAGE, "images": images}

    def look_alikes(self, image: int) -> list[int]:
        require(0 <= image < len(self._questions.pool), "There is no such image in the pool.")
        return self._questions.look_alikes(image, self._rows)

    def accuracy(self) -> State | None:
        found = self._questions.accuracy(self._rows)
        return asdict(found) if found else None

    def path_of(self, image: int) -> str:
        return self._gallery.image(image).path

    def picture(self, path: str, side: int) -> bytes:
        """Every picture on the page: as the backbone reads it, in a format that any browser shows.

        `path` is a row's, and `side` the most pixels that the longer side may have.
        """
        content = as_shown(read_content(self._gallery.item(path)))
        return self._questions.preprocessing.decode(content, partial(preview, side=side), side)

    def _read(self) -> None:
        stamp = self._table.stamp()
        self._follow_edits(self._table.rows())
        self._stamp = stamp

    def _follow_edits(self, rows: list[LabelRow]) -> None:
        """Take in rows that another program may have changed."""
        self._classes.follow_edits(rows, self._questions.fixed_classes(rows))
        self._follow(list(rows))

    def _follow(self, rows: list[LabelRow]) -> None:
        self._rows = rows
        self._gallery.follow(rows)
        self._classes.follow(rows)
        self._classes.save(self._table)
        if self._queue:
            self._queue = self._questions.still_open(self._queue, rows, self._skipped)

    @contextmanager
    def _editing(self) -> Iterator[list[LabelRow]]:
        """The rows as they are saved now. If saving fails, the session stays as it was."""
        with self._table.editing(wait=_WAIT) as rows:
            # Not by the stamp, which a coarse clock may leave as it was.
            if list(map(_ANSWER, rows)) != list(map(_ANSWER, self._rows)):
                self._follow_edits(rows)
            yield rows
        self._rows, self._stamp = rows, self._table.stamp()

    def _current(self, image: int) -> Question:
        require(
            self._queue and self._queue[0].image == image,
            "That image was answered in another tab or program, so this answer was not saved. "
            "This tab is up to date now.",
        )
        return self._queue[0]

    def _class_or_none(self, label: str | None) -> str | None:
        return label and label.strip() and self._classes.named(label)

    def _record(self, rows: list[LabelRow], given: list[Verdict]) -> _Step:
        about = [(self._gallery.hashed(each.image), each) for each in given]
        changes = verdicts.record(rows, about)
        twins = verdicts.relabel_twins(rows, changes)
        names = [self._relative(row.path) for row, _ in twins if row]
        notice = f"{some(names)} got this label too, being the same file." * bool(twins)
        paths = [image.path for image, _ in about] + [row.path for row, _ in twins if row]
        return _Step(changes + twins, paths, notice=_shown(notice))

    def _done(self, step: _Step) -> State:
        number = next(self._numbers)
        self._steps[number] = step
        self._follow(self._rows)
        return self.state() | {"step": number, "notice": step.notice}

    def _history(self) -> list[Entry]:
        paths = (path for step in reversed(self._steps.values()) for path in step.paths)
        return self._gallery.history(paths, set(map(self.path_of, self._skipped)))

    def _named(self, path: str) -> State:
        folder, name = os.path.split(_shown(self._relative(path)))
        return {"name": name, "folder": folder}

    def _listed(self, entry: Entry) -> State:
        image = self._gallery.number(entry.path)
        return {"image": image, "status": entry.status, "label": entry.label} | self._named(
            entry.path
        )

    def _described(self, question: Question) -> State:
        question = self._questions.in_full(question, self._rows)
        cards = [asdict(card) | self._named(self.path_of(card.image)) for card in question.cards]
        return asdict(question) | {
            **self._named(self.path_of(question.image)),
            "reason": _shown(question.reason),
            "suggested": question.suggested and self._classes.current(question.suggested),
            "cards": cards,
        }


def _shown(name: str) -> str:
    """A file's name need not be UTF-8, and JSON must be."""
    return name.encode(errors="replace").decode()
