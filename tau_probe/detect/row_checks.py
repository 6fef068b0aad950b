"""Checks that every set of images must pass, whether it is fitted, calibrated or tested on."""

from tau_probe.core.arguments import argument
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError, some
from tau_probe.core.rows import Rows
from tau_probe.core.spellings import Spellings


def check_finite(embeddings: Embeddings) -> None:
    bad = embeddings.non_finite().nonzero()[:, 0].tolist()
    if bad:
        raise TauProbeError(
            f"{len(bad):,} images have NaN or infinite features: "
            f"{some([embeddings.name(row) for row in bad])}. If a backbone made them, try "
            f"{argument('precision', 'fp32')}."
        )


def distinct_rows(rows: Rows) -> list[int]:
    """One row for each image, a labelled copy if there is one. Two labels for one is an error."""
    labels, check_spelling = rows.labels, Spellings()
    row_with_label = {label: row for row, label in enumerate(labels)}
    for label, row in row_with_label.items():
        check_spelling(label, rows.name(row))
    kept: dict[str, int] = {}
    for row, key in enumerate(rows.identities()):
        first = kept.setdefault(key, row)
        earlier, label = labels[first], labels[row]
        if earlier is None:
            kept[key] = row if label else first
        elif label not in (None, earlier):
            raise TauProbeError(
                f"One image has two labels: {rows.name(first)} is {earlier!r}, and its copy "
                f"{rows.name(row)} is {label!r}. Remove one."
            )
    return sorted(kept.values())
