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
from .timeline import timeline_blocks

# How much a report shows: round numbers that keep it small.
_SHOWN = 24
_SHOWN_PER_GROUP = 8
_KNOWN_ON_MAP = 600
_MAPS = "Colour marks where the map is above the threshold, and the box is its strongest region."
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
    timelines: Sequence[Timeline] = (),
) -> None:
    figures = {
        "images": f"{digest.images:,}",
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
        blocks = [Block("The pool at a glance", plots=charts), *galleries(probe, digest, alpha)]
        blocks = timeline_blocks(probe, timelines, threshold) + blocks
    page_on(probe, "Unfamiliar images", figures, blocks + unreadable(digest)).write(path)


def page_on(probe: Probe, title: str, figures: dict[str, str], blocks: list[Block]) -> Page:
    preprocessing = probe.encoder.spec.preprocessing if probe.encoder else None
    return Page(title, subtitle(probe), figures, blocks, preprocessing)


def subtitle(probe: Probe) -> str:
    info = probe.info()
    return (
        f"Scorer {probe.scorers[0]} on {info['backbone'] or 'given features'}, fitted on "
        f"{info.get('images', 0):,} images in {len(probe.classes)} classes."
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
        group_blocks.append(Block(f"Group {number}: {len(rows)} images", cards=cards, minor=True))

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
    figures = f"{kept.score[row]:.3g}"
    if not np.isnan(p_value):
        figures += f", p = {p_value:.2g}"
    lines = [figures]
    if label:
        lines.append(f"predicted {label}")
    return Card(kept.images.paths[row], kept.images.hashes[row], lines)
