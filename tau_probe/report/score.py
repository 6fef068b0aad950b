"""The report on a scored pool."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional as F

from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.files import PathLike
from tau_probe.detect.lookalikes import lookalike_groups
from tau_probe.probe.probe import Probe
from . import plots
from .digest import Kept, PoolDigest
from .page import Block, Card, Page
from .regions import mark_regions

_SHOWN, _SHOWN_A_GROUP = 24, 8
_KNOWN_ON_MAP = 600
_WITH_REGIONS, _NEIGHBOURS = 12, 3
_MAPS = "Colour marks where the map is above the threshold, and the box is its strongest region."
_REGIONS = (
    "Colour marks the regions least like any in the nearest known images. It is a hint, with no "
    "threshold: for calibrated maps of small defects, fit with --inspect."
)


def write_pool_report(
    path: PathLike, probe: Probe, digest: PoolDigest, alpha: float, flagged: int | None, rule: str
) -> None:
    figures = {
        "images": f"{digest.images:,}",
        f"flagged at {rule}": "no threshold" if flagged is None else f"{flagged:,}",
        "unreadable": f"{digest.unreadable:,}",
    }
    blocks = []
    if len(digest.sample.score):
        scores = {
            "known images, held out": probe.detector.calibration[0].cpu().numpy(),
            "pool": digest.sample.score,
        }
        threshold = probe.detector.threshold(alpha)
        charts = [plots.histogram(scores, threshold), pool_map(probe, digest, alpha)]
        blocks = [Block("The pool at a glance", plots=charts), *galleries(probe, digest, alpha)]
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
    flagged = np.flatnonzero(probe.detector.flags(top.p_value, alpha))

    def nearest(row: int) -> list[Card]:
        similar = known.features @ top.images.features[row] if len(known) else torch.empty(0)
        rows = similar.argsort(descending=True, stable=True)[:_NEIGHBOURS].tolist()
        lines = {i: ["nearest known", known.labels[i] or "no label"] for i in rows}
        return [Card(known.paths[i], known.hashes[i], lines[i], from_probe=True) for i in rows]

    def paired(row: int, *, large: bool = False) -> Card:
        card = _card(top, row)
        card.heat, card.large = digest.heat.get(card.hash), large
        card.beside = next((replace(other, large=large) for other in nearest(row)), None)
        return card

    blocks = []
    if probe.encoder and digest.from_images and not digest.heat:
        pairs = [(paired(row, large=True), nearest(row)) for row in flagged[:_WITH_REGIONS]]
        if mark_regions(probe.encoder, pairs):
            cards = [card for card, _ in pairs if card.heat]
            blocks.append(Block("Where flagged images differ", _REGIONS, cards))
    if groups := lookalike_groups(top.images.features[flagged], known.features):
        note = f"Among the {len(flagged):,} flagged images with the highest scores. "
        blocks.append(
            Block("Flagged images that look alike", note + "A large group may be a new class.")
        )
    for number, rows in enumerate(groups, 1):
        cards = [paired(row) for row in flagged[rows[:_SHOWN_A_GROUP]]]
        blocks.append(Block(f"Group {number}: {len(rows)} images", cards=cards, minor=True))
    least = [paired(row, large=bool(digest.heat)) for row in range(min(_SHOWN, len(top.score)))]
    most = first_cards(digest.lowest)
    ends = [Block("Least familiar", _MAPS if digest.heat else "", least)]
    # Defects are found by their maps, so those come first.
    ordered = ends + blocks if digest.heat else blocks + ends
    return [*ordered, Block("Most familiar", cards=most)]


def first_cards(kept: Kept) -> list[Card]:
    return [_card(kept, row) for row in range(min(_SHOWN, len(kept.score)))]


def unreadable(digest: PoolDigest) -> list[Block]:
    note = f"The first {len(digest.errors)}." if digest.unreadable > len(digest.errors) else ""
    block = Block("Unreadable files", note, header=["File", "Reason"], rows=digest.errors)
    return [block] if digest.errors else []


def pool_map(probe: Probe, digest: PoolDigest, alpha: float) -> bytes:
    known, sample = _known(probe), digest.sample
    known = known[np.random.default_rng(0).permutation(len(known))[:_KNOWN_ON_MAP]]
    groups = [f"known {label or ''}" for label in known.labels] + ["pool"] * len(sample.score)
    marked = np.r_[np.zeros(len(known), bool), probe.detector.flags(sample.p_value, alpha)]
    features = torch.cat([known.features, sample.images.features])
    return plots.feature_map(features, groups, marked, "flagged")


def _known(probe: Probe) -> Embeddings:
    sample = probe.detector.fitted_images.sample
    known = sample[[row for row, label in enumerate(sample.labels) if label != JUNK]]
    known.features = F.normalize(known.features)
    return known


def _card(kept: Kept, row: int) -> Card:
    p_value, label = kept.p_value[row], kept.images.labels[row]
    lines = [f"{kept.score[row]:.3g}" + ("" if np.isnan(p_value) else f", p = {p_value:.2g}")]
    lines += [f"predicted {label}"] if label else []
    return Card(kept.images.paths[row], kept.images.hashes[row], lines)
