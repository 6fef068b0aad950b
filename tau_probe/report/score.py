"""The report on a scored pool."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional as F

from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.files import PathLike
from tau_probe.core.neighbours import nearest
from tau_probe.detect.events import Timeline
from tau_probe.probe.probe import Probe
from . import plots
from .digest import PoolDigest, TopRows, flagged_groups
from .page import Block, Card, Page
from .tables import counted, noun
from .timeline import timeline_blocks

# How much a report shows: round numbers that keep it small.
_SHOWN = 24
_SHOWN_PER_GROUP = 10  # beside their nearest known images; the rest are folded away
_KNOWN_ON_MAP = 600
_MAPS = "Colour marks where the map is above the threshold, and the box is its strongest region."
_DRIFT = {
    True: "Drift: yes. Chance cannot explain this many unfamiliar images.",
    False: "Drift: no. Chance can explain this many unfamiliar images.",
    None: "Drift: unknown. The pool or the calibration set is too small to show it.",
}
_SCORES = "A higher score is less familiar, and p is the share of known images that score as high."
_GROUPS = (
    "Among the flagged images with the highest scores. A score does not say why an image is "
    "unfamiliar: a known class is flagged too when the camera or the light changes. Run `tau-probe "
    "diagnose POOL --report diagnosis.html` to tell shifted images from new ones."
)


def write_pool_report(
    path: PathLike,
    probe: Probe,
    digest: PoolDigest,
    alpha: float,
    flagged: int | None,
    rule: str,
    drifted: bool | None = None,
    timelines: Sequence[Timeline] = (),
) -> None:
    figures = {
        noun(digest.images, "image"): f"{digest.images:,}",
        f"flagged at {rule}": "no threshold" if flagged is None else f"{flagged:,}",
        "unreadable": f"{digest.unreadable.count:,}",
    }
    blocks = []
    if len(digest.sample.score):
        scores = {
            "known images, held out": probe.detector.calibration.scores[0].cpu().numpy(),
            "pool": digest.sample.score,
        }
        threshold = probe.detector.calibration.threshold(alpha)
        charts = [plots.histogram(scores, threshold), pool_map(probe, digest, alpha)]
        blocks = [
            *timeline_blocks(probe, timelines, threshold),
            Block("The pool at a glance", _SCORES, plots=charts),
            *galleries(probe, digest, alpha),
        ]
    page = page_on(probe, "Unfamiliar images", figures, blocks + unreadable(digest))
    page.lines = _verdict(digest, flagged, drifted)
    page.write(path)


def _verdict(digest: PoolDigest, flagged: int | None, drifted: bool | None) -> list[str]:
    scored = digest.images - digest.unreadable.count
    if not scored:
        return ["No image could be read, so drift is unknown."]
    if flagged is None:
        return ["Nothing could have been flagged, so drift is unknown. The scores still rank."]
    lines = [f"{flagged / scored:.1%} of the readable images are flagged. {_DRIFT[drifted]}"]
    if flagged > len(digest.highest.score):
        lines.append(
            f"The groups below hold only the {len(digest.highest.score):,} highest scores. The "
            "score table's `group` column has all of each group."
        )
    return lines


def page_on(probe: Probe, title: str, figures: dict[str, str], blocks: list[Block]) -> Page:
    preprocessing = probe.encoder.spec.preprocessing if probe.encoder else None
    return Page(title, subtitle(probe), figures, blocks, preprocessing)


def subtitle(probe: Probe) -> str:
    info, count = probe.info(), len(probe.classes)
    classes = f"in {counted(count, 'class', 'classes')}" if count else "with no labels"
    return (
        f"Scorer {probe.scorers[0]} on {info['backbone'] or 'given features'}, fitted on "
        f"{counted(info.get('images', 0), 'image')} {classes}."
    )


def galleries(probe: Probe, digest: PoolDigest, alpha: float) -> list[Block]:
    top, known = digest.highest, _known(probe)

    def paired(row: int, *, large: bool = False) -> Card:
        """The card of a high-scoring image, beside that of its nearest known image."""
        card = _card(top, row)
        card.heat, card.large = digest.heat.get(card.hash), large
        if len(known):
            other = int(nearest(top.images.features[[row]], known.features).rows)
            card.beside = known_card(known, other)
            card.beside.large = large
        return card

    group_blocks = []
    groups = flagged_groups(digest, probe.detector.calibration, alpha, known.features)[1]
    if groups:
        group_blocks.append(Block("Flagged images that look alike", _GROUPS))
    for number, rows in groups.items():
        cards = [paired(row) for row in rows[:_SHOWN_PER_GROUP]]
        more = [_card(top, row) for row in rows[_SHOWN_PER_GROUP:]]
        title = f"Group {number}: {counted(len(rows), 'image')}"
        group_blocks.append(Block(title, cards=cards, minor=True, more=more))

    has_maps = bool(digest.heat)
    highest = [paired(row, large=has_maps) for row in range(min(_SHOWN, len(top.score)))]
    least_familiar = Block("Least familiar", _MAPS if has_maps else "", highest)
    most_familiar = Block("Most familiar", cards=first_cards(digest.lowest))
    if has_maps:  # Defects are found by their maps, so those come first.
        return [least_familiar, *group_blocks, most_familiar]
    return [*group_blocks, least_familiar, most_familiar]


def known_card(known: Embeddings, row: int) -> Card:
    lines = ["nearest known", known.labels[row] or "no label"]
    return Card(known.paths[row], known.hashes[row], lines, from_probe=True)


def first_cards(kept: TopRows) -> list[Card]:
    return [_card(kept, row) for row in range(min(_SHOWN, len(kept.score)))]


def unreadable(digest: PoolDigest) -> list[Block]:
    first = digest.unreadable.first
    note = f"The first {len(first)}." if digest.unreadable.count > len(first) else ""
    block = Block("Unreadable files", note, header=["File", "Reason"], rows=first)
    return [block] if first else []


def pool_map(probe: Probe, digest: PoolDigest, alpha: float) -> bytes:
    known, sample = _known(probe), digest.sample
    known = known[np.random.default_rng(0).permutation(len(known))[:_KNOWN_ON_MAP]]
    groups = [f"known {label or ''}" for label in known.labels] + ["pool"] * len(sample.score)
    marked = np.r_[
        np.zeros(len(known), bool), probe.detector.calibration.flags(sample.p_value, alpha)
    ]
    features = torch.cat([known.features, sample.images.features])
    return plots.feature_map(features, groups, marked, "flagged")


def _known(probe: Probe) -> Embeddings:
    sample = probe.detector.model.fitted_images.sample
    known = sample[[row for row, label in enumerate(sample.labels) if label != JUNK]]
    known.features = F.normalize(known.features)
    return known


def _card(kept: TopRows, row: int) -> Card:
    p_value, label = kept.p_value[row], kept.images.labels[row]
    lines = [f"score {kept.score[row]:.3g}"]
    if not np.isnan(p_value):
        lines.append(f"p = {p_value:.2g}")
    if label:
        lines.append(f"predicted {label}")
    return Card(kept.images.paths[row], kept.images.hashes[row], lines)
