"""The rows of an `audit.csv`, read back for a review."""

from dataclasses import replace

from tau_probe.audits.findings import BAD_BOX, DOUBTFUL, Finding
from tau_probe.core.errors import require, warn
from tau_probe.core.files import PathLike, expanded
from tau_probe.core.labels import normalise_label
from tau_probe.data.items import absolute
from tau_probe.data.tables.paths import locate
from tau_probe.data.tables.reader import read_table

WRONG_LABEL, STRAY, COPY, LEAK, CONFLICT = "wrong_label", "stray", "copy", "leak", "conflict"
_UNKNOWN = float("nan")  # a severity that cannot be read. It compares as neither low nor high.


def read_findings(audit: PathLike, root: PathLike | None) -> list[Finding]:
    """With absolute paths, in the table's order."""
    folder = expanded(audit).parent if root is None else root
    findings, bad_boxes = [], 0
    for _, cells in read_table(audit):
        if cells.get("issue") == BAD_BOX:
            bad_boxes += 1
            continue
        require(
            cells.get("issue") in (WRONG_LABEL, STRAY, COPY, LEAK, CONFLICT),
            f"{audit} is not a table that `tau-probe audit` or `diagnose` wrote.",
        )
        finding = Finding(
            absolute(locate(cells["path"], folder)),
            normalise_label(cells.get("label")),
            cells["issue"],
            _number(cells.get("severity", "")),
            normalise_label(cells.get("suggested")),
        )
        if cells.get("related") and finding.issue in (COPY, LEAK):
            finding = replace(finding, related=absolute(locate(cells["related"], folder)))
        findings.append(finding)
    if bad_boxes:
        warn(
            f"{bad_boxes:,} bad boxes have no picture to review. Mend them in your annotation tool."
        )
    require(findings, f"{audit} lists nothing to review.")
    return findings


def is_long_shot(finding: Finding) -> bool:
    return finding.issue == WRONG_LABEL and finding.severity < DOUBTFUL


def in_words(finding: Finding) -> str:
    """The finding, and how sure the audit is of it."""
    severity, label, suggested = finding.severity, finding.label, finding.suggested
    share = f"{min(severity, 0.99):.0%}"
    if finding.issue == CONFLICT:
        return f"It is listed as both {label} and {suggested}."
    if finding.issue == WRONG_LABEL:
        claim = f"It looks like {suggested}, not {label}" if suggested else f"{label} may be wrong"
        how_sure = f"{share} likely"
    elif finding.issue == STRAY:
        claim = "It looks like no class" if label else "It is unlike the other images"
        how_sure = f"{severity:.2f} on a scale from 0.5 to 1"
    else:
        claim = "It is a copy" if finding.issue == COPY else "The other set has it too"
        how_sure = "the same file" if severity >= 1 else f"{share} alike"
    return f"{claim}: {how_sure}." if severity >= 0 else f"{claim}."


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))  # A spreadsheet may have written a decimal comma.
    except ValueError:
        return _UNKNOWN
