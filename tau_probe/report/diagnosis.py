"""The report on a diagnosed pool: each group, beside its nearest known images."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.files import PathLike
from tau_probe.diagnosis.result import NEW, SHIFTED, Diagnosis, GroupSummary
from tau_probe.probe.probe import Probe
from .page import MAX_TILES, Block, Card
from .score import known_card, page_on
from .tables import counted

# Bounds on the report's size.
_MAX_GROUPS = 40  # of each verdict
_MAX_FILES = 6000
_MAX_UNREADABLE = 200
_SECTIONS = {
    NEW: ("New", "Like no known class: a class to add, or junk."),
    SHIFTED: ("Shifted", "Known kinds of image whose look has changed."),
}


def write_diagnosis_report(
    path: PathLike,
    probe: Probe,
    found: Diagnosis,
    nearest_known: Callable[[int], Embeddings],
    table: PathLike | None,
) -> None:
    """`nearest_known` gives a few known images for each group. `table` lists every file."""
    members: dict[int | None, list[str]] = defaultdict(list)
    # The most novel come first, so an even sample of a group spans it.
    for row in np.argsort(-found.novelty, kind="stable").tolist():
        if found.verdict[row] in _SECTIONS:
            members[found.group[row]].append(found.path[row])
    by_verdict = {name: [g for g in found.groups if g.verdict == name] for name in _SECTIONS}
    shown = [group.group for groups in by_verdict.values() for group in groups[:_MAX_GROUPS]]
    sizes = [len(members[number]) for number in (*shown, None)]
    most_tiles, most_files = (_fair_share(sizes, total) for total in (MAX_TILES, _MAX_FILES))

    def block(title: str, number: int | None, note: str) -> Block:
        paths = members[number]
        spaced = np.linspace(0, len(paths) - 1, min(len(paths), most_tiles)).round().astype(int)
        if len(spaced) < len(paths):
            note += f" An even sample of {len(spaced):,} is shown."
        if table is not None and number is not None:
            note += f" In {table}, they are the rows whose group is {number}."
        files = [each for each in paths[:most_files] if each]
        known = nearest_known(number) if number else Embeddings.concatenate([])
        return Block(
            title,
            note,
            [known_card(known, row) for row in range(len(known))],
            minor=True,
            tiles=[Card(paths[row], tile=True) for row in spaced],
            files=files,
            files_title="Files" if len(files) == len(paths) else f"The first {len(files):,} files",
        )

    blocks = []
    for verdict, (title, note) in _SECTIONS.items():
        groups = by_verdict[verdict]
        if len(groups) > _MAX_GROUPS:
            note += f" These are the first {_MAX_GROUPS} of {len(groups):,} groups."
        own = [block(_title(g), g.group, _note(g)) for g in groups[:_MAX_GROUPS]]
        if verdict == NEW and members[None]:
            title_of_rest = f"In no group: {counted(len(members[None]), 'image')}"
            own.append(block(title_of_rest, None, "One-offs and false alarms."))
        blocks += [Block(title, note), *own] if own else []
    failures = [pair for pair in zip(found.path, found.error, strict=True) if pair[1]]
    if failures:
        note = f"The first {_MAX_UNREADABLE}." if len(failures) > _MAX_UNREADABLE else ""
        rows = failures[:_MAX_UNREADABLE]
        blocks.append(Block("Unreadable files", note, header=["File", "Reason"], rows=rows))
    figures = {name: f"{count:,}" for name, count in found.counts().items()}
    page = page_on(probe, "What is new in this pool", figures, blocks)
    page.lines = found.lines()[1:]  # The first is in the figures.
    page.write(path)


def _title(group: GroupSummary) -> str:
    kind = f"shifted {group.label or ''}".strip() if group.verdict == SHIFTED else "new"
    return f"Group {group.group}: {kind}, {counted(group.size, 'image')}"


def _note(group: GroupSummary) -> str:
    if group.doubtful:
        return "False alarms could explain this group."
    if group.label == JUNK:
        return f"Like the images labelled {JUNK}."
    is_named = group.label and group.verdict == NEW
    return f"Its nearest known class is {group.label}." if is_named else ""


def _fair_share(sizes: list[int], total: int) -> int:
    """The most that any one may take, if the small ones take all they need and `total` is kept."""
    for place, size in enumerate(sorted(sizes)):
        if size > (share := total // (len(sizes) - place)):
            return share
        total -= size
    return max(sizes)
