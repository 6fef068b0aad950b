"""An audit's findings, which are the rows of `audit.csv`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from tau_probe.core.arguments import argument
from tau_probe.core.clusters import connected_components
from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import some, warn
from tau_probe.core.image_ref import ImageRef
from tau_probe.core.rows import Place
from tau_probe.data.items import absolute
from .duplicates import duplicate_pairs
from .image_files import Quality
from .inputs import AuditInputs
from .label_errors import estimate_labels
from .outliers import MIN_IMAGES, stray_severity

BAD_BOX = "bad_box"
# Each value of `issue`, with what one finding and several are called.
ISSUES = {
    BAD_BOX: ("bad box", "bad boxes"),
    "conflict": ("path with two labels", "paths with two labels"),
    "wrong_label": ("likely wrong label", "likely wrong labels"),
    "stray": ("stray", "strays"),
    "copy": ("copy", "copies"),
    "leak": ("leak", "leaks"),
}
_ALWAYS_COUNTED = ("wrong_label", "stray", "copy", "leak")  # The rest are named only if found.
# Chances that a label is wrong.
LIKELY = 0.5
DOUBTFUL = 0.2  # The report leaves out those below this, and a review comes to them last.
_LISTED = 0.01  # The table holds everything from here up, for those who want every one.

_STRAY_SEVERITY = 0.5
_MIN_CLASS_SIZE = 5  # A smaller class has too few other images to predict a label from.
# Two classes overlap if this share of their images is confused, and enough to rule out a fluke.
_OVERLAP_SHARE = 0.05
_MIN_CONFUSED = 4
_THUMBNAIL_SHARE = 0.6  # of another image's pixels; a light crop keeps more
_MAX_SIMILARITY = 0.9999  # 1 is kept for files with the same bytes.


@dataclass(frozen=True)
class Finding:
    """One row of `audit.csv`. `related` is the better image of a copy, or a leak's other one."""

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
    """`findings` are in the order of `ISSUES`, and worst first within each.

    `not_checked` gives the reason for each issue that was not looked for, and `small_classes` the
    classes whose labels were not checked although others were.
    """

    images: int
    findings: list[Finding] = field(default_factory=list)
    overlaps: list[Overlap] = field(default_factory=list)
    left_out: dict[str, int] = field(default_factory=dict)
    not_checked: dict[str, str] = field(default_factory=dict)
    small_classes: list[str] = field(default_factory=list)
    places: dict[str, Place] = field(default_factory=dict, repr=False)  # of frames and boxes

    def counts(self) -> dict[str, int]:
        return {issue: sum(each.issue == issue for each in self.findings) for issue in ISSUES}

    def totals(self) -> dict[str, int]:
        """The counts for a summary: only of what was looked for, and of likely wrong labels."""
        counts = self.counts()
        counts["wrong_label"] = sum(
            each.issue == "wrong_label" and each.severity > LIKELY for each in self.findings
        )
        return {
            issue: count
            for issue, count in counts.items()
            if issue not in self.not_checked and (count or issue in _ALWAYS_COUNTED)
        }


class _Match(NamedTuple):
    """The image that a row duplicates."""

    other: int
    similarity: float


def examine(inputs: AuditInputs, generator: torch.Generator) -> Audit:
    listed, labels, conflicts = _each_path_once(inputs)
    inputs, names = replace(inputs, labels=labels), inputs.names
    bad_boxes = [Finding(row.path, row.label, BAD_BOX, 1.0) for row in inputs.bad_boxes]
    audit = Audit(len(listed), bad_boxes + conflicts, places=inputs.places)

    copies, first_of_group = _copies(inputs, listed, generator)
    for issue, matches in (("copy", copies), ("leak", _leaks(inputs, listed, audit, generator))):
        for row, (other, similarity) in matches.items():
            if _is_seen_again(issue, names[row], names[other], similarity):
                continue
            other_label = labels[other] if labels[other] != labels[row] else None
            audit.findings.append(
                Finding(names[row], labels[row], issue, similarity, other_label, names[other])
            )

    # Copies would confirm each other's label, so one represents all of its group with that label.
    first_with: dict[tuple[int, str | None], int] = {}
    representatives = {
        row: first_with.setdefault((first_of_group[row], labels[row]), row) for row in listed
    }
    rows = [row for row in first_with.values() if labels[row] != JUNK]
    wrong, suggested = _wrong_labels(inputs, rows, audit, generator)
    corrected = [suggested[row] if wrong.get(row, 0) > LIKELY else labels[row] for row in rows]
    strays = _strays(inputs, rows, corrected, audit)
    for row, judged in representatives.items():
        name, label = names[row], labels[row]
        if strays.get(judged, 0) >= _STRAY_SEVERITY:
            audit.findings.append(Finding(name, label, "stray", strays[judged], JUNK))
        if wrong.get(judged, 0) >= _LISTED:
            audit.findings.append(
                Finding(name, label, "wrong_label", wrong[judged], suggested[judged])
            )
    audit.findings.sort(key=lambda each: (list(ISSUES).index(each.issue), -each.severity))
    return audit


def _is_seen_again(issue: str, path: str, other: str, similarity: float) -> bool:
    """An object that stands still through several photos is rightly annotated in each.

    So a box is a copy only of another in its image, and a leak only if its very file is.
    """
    ref = ImageRef.parse(path)
    if ref.box is None:
        return False
    if issue == "leak":
        return similarity < 1
    return ref.without_box() != ImageRef.parse(other).without_box()


def _each_path_once(inputs: AuditInputs) -> tuple[list[int], list[str | None], list[Finding]]:
    """The first audited row of each path, every row's label, and the paths with several labels.

    A path that is listed again is no copy: dropping it would drop the only file.
    """
    labels, names = list(inputs.labels), inputs.names
    identities = inputs.identities[: inputs.audited]
    occurrences = Counter(identities)
    first_rows: dict[tuple[str, str], int] = {}
    others: dict[tuple[int, str], None] = {}  # a set that keeps its order
    for row, identity in enumerate(identities):
        path = absolute(names[row]) if occurrences[identity] > 1 else ""
        first = first_rows.setdefault((identity, path), row)
        labels[first] = labels[first] or labels[row]
        if (label := labels[row]) and label != labels[first]:
            others[first, label] = None
    conflicts = [Finding(names[row], labels[row], "conflict", 1.0, other) for row, other in others]
    return list(first_rows.values()), labels, conflicts


def _copies(
    inputs: AuditInputs, rows: list[int], generator: torch.Generator
) -> tuple[dict[int, _Match], list[int]]:
    """A better image for each row but the best of its group, and each row's first of group."""
    first_rows = _first_rows(inputs, rows)
    pairs = _near_duplicates(inputs, first_rows, first_rows, generator)
    quality = inputs.descriptors.files.quality

    def merit(row: int) -> tuple[Quality, int]:
        """The earlier row wins a tie."""
        return quality.get(row, Quality()), -row

    both_ways = pairs + [(match.other, _Match(row, match.similarity)) for row, match in pairs]
    best = dict(sorted(both_ways, key=lambda pair: merit(pair[1].other)))  # Each keeps its last.
    # A thumbnail can match two photos that differ, so it joins only the best of those.
    edges = [(row, match.other) for row, match in best.items() if merit(match.other) > merit(row)]
    for row, match in pairs:
        fewer, more = sorted(merit(each)[0].pixels for each in (row, match.other))
        if fewer >= _THUMBNAIL_SHARE * more:
            edges.append((row, match.other))
    edges += [(row, first_rows[inputs.identities[row]]) for row in rows]
    first_of_group = connected_components(inputs.audited, torch.tensor(edges)).tolist()
    kept = {first_of_group[row]: row for row in sorted(first_rows.values(), key=merit)}

    copies: dict[int, _Match] = {}
    for row in rows:
        same_bytes, keeper = first_rows[inputs.identities[row]], kept[first_of_group[row]]
        if same_bytes != row:
            copies[row] = copies.get(same_bytes, _Match(same_bytes, 1.0))
        elif row != keeper:
            is_better = merit(best[row].other) > merit(row)
            copies[row] = best[row] if is_better else best[row]._replace(other=keeper)
    return copies, first_of_group


def _leaks(
    inputs: AuditInputs, rows: list[int], audit: Audit, generator: torch.Generator
) -> dict[int, _Match]:
    """The best match in the other set, for each row that has one."""
    ours = _first_rows(inputs, rows)
    theirs = _first_rows(inputs, range(inputs.audited, len(inputs.identities)))
    if not theirs:
        audit.not_checked["leak"] = f"that needs another set, given with {argument('against')}"
        return {}
    pairs = _near_duplicates(inputs, ours, theirs, generator)
    best = dict(sorted(pairs, key=lambda pair: pair[1].similarity))  # Each row keeps its last.
    leaks = {}
    for row in rows:
        identity = inputs.identities[row]
        if identity in theirs:
            leaks[row] = _Match(theirs[identity], 1.0)
        elif ours[identity] in best:
            leaks[row] = best[ours[identity]]
    return leaks


def _first_rows(inputs: AuditInputs, rows: Iterable[int]) -> dict[str, int]:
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
    inputs: AuditInputs, rows: list[int], audit: Audit, generator: torch.Generator
) -> tuple[dict[int, float], dict[int, str]]:
    """By row, the chance of a wrong label and the likeliest other class. It adds the overlaps."""
    labels = {row: label for row in rows if (label := inputs.labels[row])}
    sizes = Counter(labels.values())
    classes = sorted(name for name, size in sizes.items() if size >= _MIN_CLASS_SIZE)
    if small := sorted(sizes.keys() - classes):
        warn(f"Labels are not checked in classes of under {_MIN_CLASS_SIZE} images: {some(small)}.")
    if len(classes) < 2:
        reason = f"that needs at least two classes of {_MIN_CLASS_SIZE} distinct images"
        audit.not_checked["wrong_label"] = reason if sizes else "the images have no labels"
        if sizes:
            warn(f"Wrong labels were not looked for, as {reason}.")
        return {}, {}
    audit.small_classes = small
    number = {name: index for index, name in enumerate(classes)}
    checked = [row for row, label in labels.items() if label in number]
    targets = torch.tensor([number[labels[row]] for row in checked])
    estimates = estimate_labels(inputs.descriptors.projected[checked], targets, generator)
    wrong = dict(zip(checked, estimates.wrong.tolist(), strict=True))
    alternatives = [classes[index] for index in estimates.alternative.tolist()]
    predicted = [classes[index] for index in estimates.predicted.tolist()]
    audit.overlaps = _overlaps([labels[row] for row in checked], predicted)
    return wrong, dict(zip(checked, alternatives, strict=True))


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


def _strays(
    inputs: AuditInputs, rows: list[int], labels: list[str | None], audit: Audit
) -> dict[int, float]:
    if len(rows) < MIN_IMAGES:
        audit.not_checked["stray"] = f"that needs at least {MIN_IMAGES} distinct images"
        warn(f"Strays were not looked for, as {audit.not_checked['stray']}.")
        return {}
    targets = None
    if None not in labels:
        targets = torch.from_numpy(np.unique(np.array(labels), return_inverse=True)[1])
    severity = stray_severity(inputs.features, torch.tensor(rows), targets)
    return dict(zip(rows, severity.tolist(), strict=True))
