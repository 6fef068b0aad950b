"""The report on an audit, and the summary that the terminal shares with it."""

import shlex

from tau_probe.audits.findings import BAD_BOX, DOUBTFUL, ISSUES, Audit, Finding
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.errors import some
from tau_probe.core.files import PathLike
from tau_probe.core.rows import ANNOTATION
from .page import Block, Card, Page
from .tables import counted, noun

# Round numbers that keep the report small.
_SHOWN = 60
_OVERLAPS = 20
_SECTIONS = {
    BAD_BOX: (
        "Bad boxes",
        "Each is empty, outside its image or unreadable. `score` gives each reason.",
    ),
    "conflict": ("Paths with two labels", "Each is listed under both. `fit` stops at these."),
    "wrong_label": (
        "Doubtful labels",
        "The label, the likelier class, and the chance of a mistake.",
    ),
    "stray": ("Strays", "They look like no class. The oddest come first, and the last may belong."),
    "copy": ("Copies", "Each copy is on the left, and the image to keep is on its right."),
    "leak": ("Leaks", "Each is on the left, and its copy in the other set is on its right."),
}
_NOT_CHECKED = {"wrong_label": "Wrong labels"}  # Other issues go by their plural.


def summary_lines(audit: Audit) -> list[str]:
    """What was found, and then what was not looked for."""
    parts = []
    for issue, count in audit.totals().items():
        less_likely = audit.counts()[issue] - count
        more = f" (and {less_likely:,} less likely)" if less_likely else ""
        parts.append(counted(count, *ISSUES[issue]) + more)
    lines = [f"Of {counted(audit.images, 'image')}: {', '.join(parts)}."]
    if audit.not_checked:
        lines.append(f"Not looked for: {', '.join(_not_checked(audit)).lower()}.")
    return lines


def write_audit_report(
    path: PathLike, audit: Audit, reading: Preprocessing | None, table: PathLike | None = None
) -> None:
    """`table` is where the findings were written, if they were."""
    figures = {noun(audit.images, "image"): f"{audit.images:,}"}
    figures |= {
        noun(count, *ISSUES[issue]): f"{count:,}" for issue, count in audit.totals().items()
    }
    blocks = [block for issue in ISSUES if (block := _section(audit, issue, table))]
    if audit.overlaps:
        rows = [(each.first, each.second, f"{each.share:.0%}") for each in audit.overlaps]
        note = "The share of the two classes' images that look more like the other one."
        header = ["Class", "Class", "Confused"]
        blocks.append(Block("Classes that overlap", note, header=header, rows=rows[:_OVERLAPS]))
    subtitle = "Nothing was found to review."
    if audit.findings:
        review = f"`tau-probe label DATA --review {shlex.quote(str(table))}`"
        subtitle = f"Go through the findings with {review}." if table else ""
    Page("Audit", subtitle, figures, blocks, reading, _gaps(audit)).write(path)


def _not_checked(audit: Audit) -> dict[str, str]:
    return {
        _NOT_CHECKED.get(issue, plural.capitalize()): audit.not_checked[issue]
        for issue, (_, plural) in ISSUES.items()
        if issue in audit.not_checked
    }


def _gaps(audit: Audit) -> list[str]:
    lines = [f"{name} were not looked for, as {why}." for name, why in _not_checked(audit).items()]
    if audit.small_classes:
        lines.append(f"Too few images to check the labels of: {some(audit.small_classes)}.")
    if audit.left_out:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in audit.left_out.items())
        lines.append(f"Left out: {counts}.")
    return lines


def _section(audit: Audit, issue: str, table: PathLike | None) -> Block | None:
    every = [each for each in audit.findings if each.issue == issue]
    found = [each for each in every if each.severity >= DOUBTFUL]
    if not found:
        return None
    title, note = _SECTIONS[issue]
    if issue == BAD_BOX:  # They have no picture.
        rows = [
            (each.path, audit.places[each.path].get(ANNOTATION, ""), each.label or "")
            for each in found[:_SHOWN]
        ]
        header = ["Box", "Annotation", "Label"]
        return Block(f"{title}: {len(found):,}", note, header=header, rows=rows)
    if issue == "wrong_label":
        note += f" These have a chance of {DOUBTFUL:.0%} or more; over half counts as likely."
    if len(found) > _SHOWN:
        note += f" The worst {_SHOWN} are shown" + (f", and {table} has all." if table else ".")
    return Block(f"{title}: {len(found):,}", note, [_card(each) for each in found[:_SHOWN]])


def _card(found: Finding) -> Card:
    label = found.label or ""
    if found.related is not None:
        alike = "the same file" if found.severity == 1 else f"{min(found.severity, 0.99):.0%} alike"
        # `suggested` is set only if the other image's label differs. A leak's may have none.
        other_label = found.suggested or (label if found.issue == "copy" else "")
        other = Card(found.related, lines=[other_label, "keep" if found.issue == "copy" else ""])
        return Card(found.path, lines=[label, alike], beside=other)
    if found.issue == "conflict":
        return Card(found.path, lines=[f"{label} and {found.suggested}"])
    if found.issue == "wrong_label":
        chance = f"{min(found.severity, 0.99):.0%} chance"
        return Card(found.path, lines=[f"{label} → {found.suggested}", chance])
    return Card(found.path, lines=[label, f"severity {found.severity:.2f}"])
