"""What an answer does to the rows of the label table, and how that is taken back."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tau_probe.core.rows import Row
from tau_probe.labels.table import LabelRow

# Words in `reviewed`, beside the kinds of finding. They say what having no label means.
KEPT, OUT = "kept", "out"
_BY_AUDIT = "audit"  # in `picked`: an image that only a finding brought here is no random sample

Change = tuple[LabelRow | None, LabelRow | None]  # a row before and after; None if there is none


@dataclass(frozen=True)
class Verdict:
    image: int
    label: str  # "" for none
    picked: str = ""  # It counts only where the table does not say yet.
    reviewed: tuple[str, ...] = ()


def record(rows: list[LabelRow], verdicts: Sequence[tuple[Row, Verdict]]) -> list[Change]:
    """Leave each image with one row, which holds its verdict."""
    at_path = defaultdict(list)
    for place, row in enumerate(rows):
        at_path[row.path].append(place)
    changes: list[Change] = []
    repeats: set[int] = set()
    for image, verdict in verdicts:
        places = [place for place in at_path[image.path] if rows[place].hash in ("", image.hash)]
        if not image.hash:  # Its file has gone, so only the path can tell.
            places = at_path[image.path]
        if not places:
            new = LabelRow(image.path, picked=verdict.picked or _BY_AUDIT)
            rows.append(_with_verdict(new, image, verdict))
            changes.append((None, rows[-1]))
            continue
        first, *others = places
        before = merged = rows[first]
        for place in others:
            merged = merged.with_metadata_from(rows[place])
            changes.append((rows[place], None))
        repeats.update(others)
        rows[first] = _with_verdict(merged, image, verdict)
        if rows[first] != before:
            changes.append((before, rows[first]))
    rows[:] = [row for place, row in enumerate(rows) if place not in repeats]
    return changes


def _with_verdict(row: LabelRow, image: Row, verdict: Verdict) -> LabelRow:
    earlier = [word for word in row.reviewed.split() if word not in (KEPT, OUT)]
    return replace(
        row.with_metadata_from(image),
        label=verdict.label or None,
        hash=image.hash or row.hash,
        picked=row.picked or verdict.picked,
        reviewed=" ".join(dict.fromkeys([*earlier, *verdict.reviewed])),
    )


def relabel_twins(rows: list[LabelRow], changes: list[Change]) -> list[Change]:
    """Give a new label to the same file under other names, as one with two would stop `fit`."""
    given = {
        after.hash: after.label
        for before, after in changes
        if after and after.hash and after.label and not (before and before.label == after.label)
    }
    twins: list[Change] = []
    for place, row in enumerate(rows):
        if row.label and given.get(row.hash, row.label) != row.label:
            rows[place] = replace(row, label=given[row.hash])
            twins.append((row, rows[place]))
    return twins


def rename(rows: list[LabelRow], old: str, new: str) -> list[Change]:
    changes: list[Change] = []
    for place, row in enumerate(rows):
        if row.label == old:
            rows[place] = replace(row, label=new)
            changes.append((row, rows[place]))
    return changes


def take_back(rows: list[LabelRow], changes: list[Change]) -> int:
    """Return how many rows stay as they are: one that has been edited since is no longer ours."""
    places = defaultdict(list)
    for place, row in enumerate(rows):
        places[tuple(row.cells().values())].append(place)
    edited, added = set(), set()
    for before, after in reversed(changes):
        if after is None:
            if before is not None and before.path not in edited:
                rows.append(replace(before, line=None))
        elif not (found := places[tuple(after.cells().values())]):
            edited.add(after.path)
        elif before is None:
            added.add(found.pop())
        else:
            place = found.pop()
            rows[place] = replace(
                before, line=rows[place].line, user_columns=rows[place].user_columns
            )
    rows[:] = [row for place, row in enumerate(rows) if place not in added]
    return len(edited)
