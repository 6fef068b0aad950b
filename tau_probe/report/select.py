"""The report on a batch to label."""

from collections import Counter

from tau_probe.active.query import ChosenBatch, Query
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.files import PathLike
from . import plots
from .page import Block, Card, Page

# Round numbers that keep the report small.
_SHOWN = 400
_SHOWN_CLASSES = 100


def write_batch_report(
    path: PathLike,
    query: Query,
    batch: ChosenBatch,
    pool: Embeddings,
    reading: Preprocessing | None,
) -> None:
    picks = batch.picks
    cards = [
        Card(p.path, p.hash, [f"{p.rank}. {p.predicted or ''}", p.reason]) for p in picks[:_SHOWN]
    ]
    balance = Counter(pick.predicted for pick in picks if pick.predicted).most_common(
        _SHOWN_CLASSES
    )
    blocks = [
        Block("Map", plots=[plots.feature_map(*query.map_of(batch, pool), "picked")]),
        Block("Contact sheet", f"The first {_SHOWN}." if len(picks) > _SHOWN else "", cards=cards),
    ]
    if balance:
        blocks.insert(1, Block("Class balance", header=["Suggested label", "Picks"], rows=balance))
    figures = {"picks": f"{len(picks):,}", "candidates": f"{len(pool):,}"}
    Page("Images to label", f"Chosen by {query.name}.", figures, blocks, reading).write(path)
