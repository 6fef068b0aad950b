"""Going through the groups of a diagnosis, with one answer for each."""

import random
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import require, some, warn
from tau_probe.core.files import PathLike, expanded
from tau_probe.core.labels import normalise_label
from tau_probe.core.rows import Row, Rows
from tau_probe.data.items import absolute
from tau_probe.data.tables.paths import locate
from tau_probe.data.tables.reader import read_table
from tau_probe.diagnosis.result import COLUMNS, NEW, SHIFTED
from tau_probe.labels.table import LabelRow
from .questions import Question, Questions
from .verdicts import Verdict

# Only what the page shows is labelled. Of a larger group it shows this many, which teach a class.
_MAX_SHOWN = 120
_ISSUE = "group"  # in `reviewed`
_PICKED = "diagnose"  # They stood out from the pool, so they cannot set a threshold.


def is_diagnosis(table: PathLike) -> bool:
    return next((cells.keys() >= COLUMNS.keys() for _, cells in read_table(table)), False)


class GroupReview(Questions):
    """`pool` gives the images their own `group` and other columns. It may be None."""

    kind = "groups"

    def __init__(
        self,
        diagnosis: PathLike,
        pool: Iterable[Row] | None,
        preprocessing: Preprocessing,
        root: PathLike | None,
    ) -> None:
        folder = expanded(diagnosis).parent if root is None else root
        groups: dict[str, list[dict[str, str]]] = defaultdict(list)
        for _, cells in read_table(diagnosis):
            if cells["verdict"] in (NEW, SHIFTED) and cells["group"] and cells["path"]:
                groups[cells["group"]].append(cells)
        require(groups, f"{diagnosis} lists no group of image files to review.")
        paths = {
            name: [absolute(locate(cells["path"], folder)) for cells in _sample(members)]
            for name, members in groups.items()
        }
        images = {path: Row(path) for each in paths.values() for path in each}
        if pool is not None:
            images = _found_in(pool, images.keys(), diagnosis)
        self.pool, self.preprocessing = Rows.of(list(images.values())), preprocessing
        self.classes = []
        place = {path: number for number, path in enumerate(images)}
        self._questions = []
        for name in sorted(groups, key=lambda name: (len(name), name)):
            members = tuple(dict.fromkeys(place[path] for path in paths[name] if path in place))
            if members:
                self._questions.append(_question(name, groups[name], members))

    def next_batch(self, rows: list[LabelRow], skipped: Collection[int]) -> list[Question]:
        """The images that were left out of an answer are asked about again, as a smaller group."""
        done = {
            row.path
            for row in rows
            if row.label or row.is_taken_out or _ISSUE in row.reviewed.split()
        }
        questions = []
        for each in self._questions:
            left = tuple(image for image in each.members if self.pool.paths[image] not in done)
            if left and left[0] not in skipped:
                questions.append(replace(each, image=left[0], members=left))
        return questions

    def verdicts(
        self, asked: Question, label: str | None, chosen: list[int], rows: list[LabelRow]
    ) -> list[Verdict]:
        is_part = chosen and set(chosen) <= set(asked.members)
        require(is_part, "Choose one or more of the group's images.")
        return [Verdict(each, label or "", _PICKED, (_ISSUE,)) for each in dict.fromkeys(chosen)]

    def fixed_classes(self, rows: list[LabelRow]) -> set[str]:
        return set(self.classes)


def _sample(members: list[dict[str, str]]) -> list[dict[str, str]]:
    """The same one at every start, so that a settled group stays settled."""
    return random.Random(0).sample(members, min(len(members), _MAX_SHOWN))


def _found_in(pool: Iterable[Row], paths: Collection[str], diagnosis: PathLike) -> dict[str, Row]:
    located = ((absolute(row.path), row) for row in pool if row.path)
    found = {path: Row(path, **row.metadata()) for path, row in located if path in paths}
    missing = [path for path in paths if path not in found]
    require(found, f"None of the images in {diagnosis} is in the pool: {some(missing)}.")
    if missing:
        warn(f"{len(missing):,} images of {diagnosis} are outside the pool: {some(missing)}.")
    return found


def _question(name: str, group: list[dict[str, str]], members: tuple[int, ...]) -> Question:
    labels = [cells["label"] for cells in group]
    label = normalise_label(max(dict.fromkeys(labels), key=labels.count))
    size = f"Group {name}, of {len(group):,} images,"
    if group[0]["verdict"] == SHIFTED:
        reason = f"{size} looks like {label or 'the known images'} under a shift."
    elif label == JUNK:
        reason = f"{size} looks like earlier junk."
    else:
        nearest = f" Its nearest known class is {label}." if label else ""
        reason, label = f"{size} looks new.{nearest}", None
    return Question(members[0], reason, label, picked=_PICKED, members=members)
