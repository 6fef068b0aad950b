"""From what is known of each image to the rows of `audit.csv`."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import some, warn
from .duplicates import Views, group_leaders, near_copies
from .label_errors import judge_labels
from .outliers import FEWEST_IMAGES, strangeness

ISSUES = ("wrong_label", "stray", "copy", "leak")
DOUBTFUL = 0.2  # Labels that are less likely to be wrong are listed, for those who want every one.
_LISTED, _STRAY = 0.01, 0.5
_SMALLEST_CLASS = 5
_OVERLAP, _FEWEST_CONFUSED = 0.05, 4


@dataclass(frozen=True)
class Finding:
    """One row of `audit.csv`. `related` is the other image of a copy or a leak."""

    path: str
    label: str | None
    issue: str
    severity: float
    suggested: str | None = None
    related: str | None = None


@dataclass(frozen=True)
class Overlap:
    """Two classes, and the share of their images that the others take for the wrong one of them."""

    first: str
    second: str
    share: float


@dataclass
class Audit:
    """`findings` are in the order of `ISSUES`, and worst first within each."""

    images: int
    findings: list[Finding] = field(default_factory=list)
    overlaps: list[Overlap] = field(default_factory=list)
    left_out: dict[str, int] = field(default_factory=dict)

    def counts(self) -> dict[str, int]:
        return {issue: sum(each.issue == issue for each in self.findings) for issue in ISSUES}


@dataclass(frozen=True)
class Evidence:
    """The first `own` rows are the data, and the rest what it is checked against."""

    own: int
    names: list[str]
    labels: list[str | None]
    identities: list[str]
    features: Tensor  # bfloat16
    views: Views


def examine(evidence: Evidence, generator: torch.Generator) -> Audit:
    own, names, labels = evidence.own, evidence.names, evidence.labels
    audit = Audit(own)

    def note(issue: str, row: int, severity: float, suggested: str | None, other: int = -1) -> None:
        related = names[other] if other >= 0 else None
        audit.findings.append(Finding(names[row], labels[row], issue, severity, suggested, related))

    copies, leaks, leaders = _copies_and_leaks(evidence, generator)
    for issue, found in (("copy", copies), ("leak", leaks)):
        for row, (likeness, other) in found.items():
            note(
                issue, row, likeness, labels[other] if labels[other] != labels[row] else None, other
            )

    # Copies would vouch for each other, so one stands for all that share its label.
    standing: dict[tuple[int, str | None], int] = {}
    stands_for = [standing.setdefault((leaders[row], labels[row]), row) for row in range(own)]
    rows = [row for row in standing.values() if labels[row] != JUNK]
    wrong, suggested = _wrong_labels(evidence, rows, audit, generator)
    believed = [suggested[row] if wrong.get(row, 0) > 0.5 else labels[row] for row in rows]
    strange = _strays(evidence, rows, believed, generator)
    for row, judged in enumerate(stands_for):
        if strange.get(judged, 0) >= _STRAY:
            note("stray", row, strange[judged], JUNK)
        if wrong.get(judged, 0) >= _LISTED:
            note("wrong_label", row, wrong[judged], suggested[judged])
    audit.findings.sort(key=lambda each: (ISSUES.index(each.issue), -each.severity))
    return audit


Partners = dict[int, tuple[float, int]]  # by row: the likeness of its partner, and that row


def _copies_and_leaks(
    evidence: Evidence, generator: torch.Generator
) -> tuple[Partners, Partners, list[int]]:
    own, identities = evidence.own, evidence.identities
    ours, theirs = dict[str, int](), dict[str, int]()
    for row, key in enumerate(identities):
        (ours if row < own else theirs).setdefault(key, row)
    original = [ours[key] for key in identities[:own]]

    def search(among: dict[str, int]) -> list[tuple[int, int, float]]:
        rows, others = (torch.tensor(list(each.values())) for each in (ours, among))
        found = near_copies(evidence.views, rows, others, generator)
        likeness = found.likeness.clamp(max=0.9999).tolist()  # 1 is kept for the same bytes.
        return list(zip(found.first.tolist(), found.second.tolist(), likeness, strict=True))

    pairs = search(ours) + [(row, first, 1.0) for row, first in enumerate(original) if row != first]
    leaders = group_leaders(own, *np.array([p[:2] for p in pairs], int).reshape(-1, 2).T).tolist()
    both_ways = [(a, b, value) for *ends, value in pairs for a, b in (ends, ends[::-1])]
    both_ways.sort(key=lambda pair: (pair[1] < pair[0], pair[2], -pair[1]))  # The last one stays.
    copies = {row: (value, other) for row, other, value in both_ways if leaders[row] != row}

    across = sorted(search(theirs), key=lambda pair: pair[2]) if theirs else []
    leaked = {row: (value, other) for row, other, value in across}
    leaked |= {row: (1.0, theirs[key]) for key, row in ours.items() if key in theirs}
    return copies, {row: leaked[at] for row, at in enumerate(original) if at in leaked}, leaders


def _wrong_labels(
    evidence: Evidence, rows: list[int], audit: Audit, generator: torch.Generator
) -> tuple[dict[int, float], dict[int, str]]:
    sizes = Counter(label for row in rows if (label := evidence.labels[row]))
    classes = sorted(name for name, size in sizes.items() if size >= _SMALLEST_CLASS)
    if small := sorted(sizes.keys() - classes):
        warn(f"Labels are not checked in classes of under {_SMALLEST_CLASS} images: {some(small)}.")
    if len(classes) < 2:
        if sizes:
            warn("It takes two classes to find wrong labels, so none were looked for.")
        return {}, {}
    number = {name: index for index, name in enumerate(classes)}
    rows = [row for row in rows if evidence.labels[row] in number]
    targets = torch.tensor([number[evidence.labels[row] or ""] for row in rows])
    opinion = judge_labels(evidence.views.space[rows], targets, generator)
    ends = torch.stack([targets, opinion.predicted], 1).sort(1).values.tolist()
    for (a, b), count in Counter(map(tuple, ends)).items():
        share = count / (sizes[classes[a]] + sizes[classes[b]])
        if a != b and share >= _OVERLAP and count >= _FEWEST_CONFUSED:
            audit.overlaps.append(Overlap(classes[a], classes[b], share))
    audit.overlaps.sort(key=lambda each: -each.share)
    others = (classes[index] for index in opinion.other.tolist())
    return dict(zip(rows, opinion.wrong.tolist(), strict=True)), dict(
        zip(rows, others, strict=True)
    )


def _strays(
    evidence: Evidence, rows: list[int], labels: list[str | None], generator: torch.Generator
) -> dict[int, float]:
    if len(rows) < FEWEST_IMAGES:
        warn(f"It takes {FEWEST_IMAGES} distinct images to find strays, so none were looked for.")
        return {}
    targets = None
    if None not in labels:
        targets = torch.from_numpy(np.unique(np.array(labels), return_inverse=True)[1])
    found = strangeness(evidence.features, torch.tensor(rows), targets, generator)
    return dict(zip(rows, found.tolist(), strict=True))
