"""The report on an audit."""

from tau_probe.audits.findings import DOUBTFUL, Audit, Finding
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.files import PathLike
from .page import Block, Card, Page

# Round numbers that keep the report small.
_SHOWN = 60
_OVERLAPS = 20
_SECTIONS = {
    "wrong_label": ("Doubtful labels", "Each with the chance that its label is wrong."),
    "stray": ("Strays", "They look like no class."),
    "copy": ("Copies", "Each beside the image that it repeats."),
    "leak": ("Leaks", "Each beside its copy in the other set."),
}


def write_audit_report(path: PathLike, audit: Audit, reading: Preprocessing | None) -> None:
    blocks, figures = [], {"images": f"{audit.images:,}"}
    for issue, (title, note) in _SECTIONS.items():
        found = [
            each for each in audit.findings if each.issue == issue and each.severity >= DOUBTFUL
        ]
        figures[title.lower()] = f"{len(found):,}"
        if found:
            if len(found) > _SHOWN:
                note += f" The worst {_SHOWN}."
            blocks.append(Block(title, note, cards=[_card(each) for each in found[:_SHOWN]]))
    if audit.overlaps:
        rows = [(each.first, each.second, f"{each.share:.0%}") for each in audit.overlaps]
        note = "The share of the two classes' images that look more like the other one."
        header = ["Class", "Class", "Confused"]
        blocks.append(Block("Classes that overlap", note, header=header, rows=rows[:_OVERLAPS]))
    subtitle = "Go through these with `tau-probe label DATA --review audit.csv`."
    Page("Audit", subtitle, figures, blocks, reading).write(path)


def _card(found: Finding) -> Card:
    label = found.label or ""
    if found.related is not None:
        similarity = "the same file" if found.severity == 1 else f"similarity {found.severity:.3f}"
        # `suggested` is set only if the other image's label differs. A leak's may have none.
        other_label = found.suggested or (label if found.issue == "copy" else "")
        other = Card(found.related, lines=[other_label])
        return Card(found.path, lines=[label, similarity], beside=other)
    if found.issue == "stray":
        return Card(found.path, lines=[label, f"severity {found.severity:.2f}"])
    return Card(found.path, lines=[f"{label} → {found.suggested}", f"{found.severity:.0%}"])
