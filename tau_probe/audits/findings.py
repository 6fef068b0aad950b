"""An audit's findings, which are the rows of `audit.csv`."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from tau_probe.core.clusters import connected_components
from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import some, warn
from .duplicates import duplicate_pairs
from .inputs import AuditInputs
from .label_errors import estimate_labels
from .outliers import MIN_IMAGES, stray_severity

ISSUES = ("wrong_label", "stray", "copy", "leak")
# Chances that a label is wrong.
LIKELY = 0.5
DOUBTFUL = 0.2  # The report leaves out those below this, and a review comes to them last.
_LISTED = 0.01  # The table holds everything from here up, for those who want every one.

_STRAY_SEVERITY = 0.5
_MIN_CLASS_SIZE = 5  # A smaller class has too few other images to predict a label from.
# Two classes overlap if this share of their images is confused, and enough to rule out a fluke.
_OVERLAP_SHARE = 0.05
_MIN_CONFUSED = 4
_MAX_SIMILARITY = 0.9999  # 1 is kept for files with the same bytes.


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
    """Two classes, and the share of their images that are predicted as the other of the two."""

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


class _Match(NamedTuple):
    """The image that a row duplicates."""

    other: int
    similarity: float


def examine(inputs: AuditInputs, generator: torch.Generator) -> Audit:
    names, labels = inputs.names, inputs.labels
    audit = Audit(inputs.audited)

    copies, first_of_group = _copies(inputs, generator)
    for issue, matches in (("copy", copies), ("leak", _leaks(inputs, generator))):
        for row, (other, similarity) in matches.items():
            other_label = labels[other] if labels[other] != labels[row] else None
            audit.findings.append(
                Finding(names[row], labels[row], issue, similarity, other_label, names[other])
            )

    # Copies would confirm each other's label, so one represents all of its group with that label.
    first_with: dict[tuple[int, str | None], int] = {}
    representatives = [
        first_with.setdefault((first_of_group[row], labels[row]), row)
        for row in range(inputs.audited)
    ]
    rows = [row for row in first_with.values() if labels[row] != JUNK]
    wrong, suggested, audit.overlaps = _wrong_labels(inputs, rows, generator)
    corrected = [suggested[row] if wrong.get(row, 0) > LIKELY else labels[row] for row in rows]
    strays = _strays(inputs, rows, corrected)
    for row, judged in enumerate(representatives):
        name, label = names[row], labels[row]
        if strays.get(judged, 0) >= _STRAY_SEVERITY:
            audit.findings.append(Finding(name, label, "stray", strays[judged], JUNK))
        if wrong.get(judged, 0) >= _LISTED:
            audit.findings.append(
                Finding(name, label, "wrong_label", wrong[judged], suggested[judged])
            )
    audit.findings.sort(key=lambda each: (ISSUES.index(each.issue), -each.severity))
    return audit


def _copies(inputs: AuditInputs, generator: torch.Generator) -> tuple[dict[int, _Match], list[int]]:
    """A match for each audited row but the first of its group, and each row's first of group."""
    first_rows = _first_rows(inputs, range(inputs.audited))
    pairs = _near_duplicates(inputs, first_rows, first_rows, generator)
    for row in range(inputs.audited):
        same_bytes = first_rows[inputs.identities[row]]
        if same_bytes != row:
            pairs.append((row, _Match(same_bytes, 1.0)))
    edges = torch.tensor([(row, match.other) for row, match in pairs], dtype=torch.long)
    first_of_group = connected_components(inputs.audited, edges.reshape(-1, 2)).tolist()

    def preference(pair: tuple[int, _Match]) -> tuple[bool, float, int]:
        """An earlier row before a later one, then the most similar, then the earliest."""
        row, match = pair
        return match.other < row, match.similarity, -match.other

    both_ways = []
    for row, match in pairs:
        both_ways += [(row, match), (match.other, _Match(row, match.similarity))]
    best = dict(sorted(both_ways, key=preference))  # Each row keeps its last, and so its best.
    return {row: match for row, match in best.items() if first_of_group[row] != row}, first_of_group


def _leaks(inputs: AuditInputs, generator: torch.Generator) -> dict[int, _Match]:
    """The best match in the other set, for each audited row that has one."""
    ours = _first_rows(inputs, range(inputs.audited))
    theirs = _first_rows(inputs, range(inputs.audited, len(inputs.identities)))
    if not theirs:
        return {}
    pairs = _near_duplicates(inputs, ours, theirs, generator)
    best = dict(sorted(pairs, key=lambda pair: pair[1].similarity))  # Each row keeps its last.
    leaks = {}
    for row, identity in enumerate(inputs.identities[: inputs.audited]):
        if identity in theirs:
            leaks[row] = _Match(theirs[identity], 1.0)
        elif ours[identity] in best:
            leaks[row] = best[ours[identity]]
    return leaks


def _first_rows(inputs: AuditInputs, rows: range) -> dict[str, int]:
    """The first of these rows to have each identity."""
    first: dict[str, int] = {}
    for row in rows:
        first.setdefault(inputs.identities[row], row)
    return first


def _near_duplicates(
    inputs: AuditInputs, ours: dict[str, int], among: dict[str, int], generator: torch.Generator
) -> list[tuple[int, _Match]]:
    rows, others = torch.tensor(list(ours.values())), torch.tensor(list(among.values()))
    pairs, similarity = duplicate_pairs(inputs.descriptors, rows, others, generator)
    values = similarity.clamp(max=_MAX_SIMILARITY).tolist()
    return [
        (row, _Match(other, value))
        for (row, other), value in zip(pairs.tolist(), values, strict=True)
    ]


def _wrong_labels(
    inputs: AuditInputs, rows: list[int], generator: torch.Generator
) -> tuple[dict[int, float], dict[int, str], list[Overlap]]:
    """By row, the chance of a wrong label and the likeliest other class; and the overlaps."""
    labels = {row: label for row in rows if (label := inputs.labels[row])}
    sizes = Counter(labels.values())
    classes = sorted(name for name, size in sizes.items() if size >= _MIN_CLASS_SIZE)
    if small := sorted(sizes.keys() - classes):
        warn(f"Labels are not checked in classes of under {_MIN_CLASS_SIZE} images: {some(small)}.")
    if len(classes) < 2:
        if sizes:
            warn("Wrong labels were not looked for, as that needs at least two classes.")
        return {}, {}, []
    number = {name: index for index, name in enumerate(classes)}
    checked = [row for row, label in labels.items() if label in number]
    targets = torch.tensor([number[labels[row]] for row in checked])
    estimates = estimate_labels(inputs.descriptors.projected[checked], targets, generator)
    wrong = dict(zip(checked, estimates.wrong.tolist(), strict=True))
    alternatives = [classes[index] for index in estimates.alternative.tolist()]
    predicted = [classes[index] for index in estimates.predicted.tolist()]
    overlaps = _overlaps([labels[row] for row in checked], predicted)
    return wrong, dict(zip(checked, alternatives, strict=True)), overlaps


def _overlaps(given: list[str], predicted: list[str]) -> list[Overlap]:
    sizes = Counter(given)
    confused = Counter(
        (min(a, b), max(a, b)) for a, b in zip(given, predicted, strict=True) if a != b
    )
    overlaps = []
    for (first, second), count in confused.items():
        share = count / (sizes[first] + sizes[second])
        if share >= _OVERLAP_SHARE and count >= _MIN_CONFUSED:
            overlaps.append(Overlap(first, second, share))
    return sorted(overlaps, key=lambda each: -each.share)


def _strays(inputs: AuditInputs, rows: list[int], labels: list[str | None]) -> dict[int, float]:
    if len(rows) < MIN_IMAGES:
        warn(f"Strays were not looked for, as that needs at least {MIN_IMAGES} distinct images.")
        return {}
    targets = None
    if None not in labels:
        targets = torch.from_numpy(np.unique(np.array(labels), return_inverse=True)[1])
    severity = stray_severity(inputs.features, torch.tensor(rows), targets)
    return dict(zip(rows, severity.tolist(), strict=True))
