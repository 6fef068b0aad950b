"""The report on a scored pool."""

import numpy as np
import torch
from torch.nn import functional as F

from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.files import PathLike
from tau_probe.probe.probe import Probe
from . import plots
from .digest import Kept, PoolDigest
from .page import Block, Card, Page

_SHOWN, _GROUPS, _SHOWN_A_GROUP, _MIN_GROUP = 24, 8, 8, 3
_KNOWN_ON_MAP = 600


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

    def paired(row: int) -> Card:
        card = _card(top, row)
        if len(known):
            nearest = int((known.features @ top.images.features[row]).argmax())
            lines = ["nearest known", known.labels[nearest] or "no label"]
            card.beside = Card(known.paths[nearest], known.hashes[nearest], lines, from_probe=True)
        return card

    blocks = []
    if groups := _alike(top.images.features[flagged], known.features):
        note = f"Among the {len(flagged):,} flagged images with the highest scores. "
        blocks.append(
            Block("Flagged images that look alike", note + "A large group may be a new class.")
        )
    for number, rows in enumerate(groups, 1):
        cards = [paired(row) for row in flagged[rows[:_SHOWN_A_GROUP]]]
        blocks.append(Block(f"Group {number}: {len(rows)} images", cards=cards, minor=True))
    least = [paired(row) for row in range(min(_SHOWN, len(top.score)))]
    most = first_cards(digest.lowest)
    return [*blocks, Block("Least familiar", cards=least), Block("Most familiar", cards=most)]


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


def _alike(flagged: torch.Tensor, known: torch.Tensor) -> list[np.ndarray]:
    """Groups of rows that lie in one direction from the known images, the largest first."""
    from sklearn.cluster import AgglomerativeClustering

    if len(flagged) < _MIN_GROUP:
        return []
    directions = F.normalize(flagged - (known if len(known) else flagged).mean(0))
    clustering = AgglomerativeClustering(
        None, metric="precomputed", linkage="average", distance_threshold=0.6
    )
    assigned = clustering.fit_predict((1 - directions @ directions.T).clamp(min=0).numpy())
    groups = [np.flatnonzero(assigned == group) for group in np.unique(assigned)]
    return sorted((g for g in groups if len(g) >= _MIN_GROUP), key=len, reverse=True)[:_GROUPS]
