"""The report on a batch to label."""

from collections import Counter

from tau_probe.active.query import ChosenBatch, Query
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.files import PathLike
from tau_probe.labels.records import Selected
from . import plots
from .page import Block, Card, Page
from .tables import noun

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
    cards = [Card(pick.path, pick.hash, [_guess(pick), pick.reason]) for pick in picks[:_SHOWN]]
    notes = ["Each has its rank, any suggested label with its confidence, and why it was picked."]
    if 0 < (drawn := sum(pick.picked == "random" for pick in picks)) < len(picks):
        notes.append(f"The last {drawn:,} {noun(drawn, 'is', 'are')} random, to calibrate with.")
    if len(picks) > _SHOWN:
        notes.append(f"The first {_SHOWN} are shown.")
    balance = Counter(pick.predicted for pick in picks if pick.predicted).most_common(
        _SHOWN_CLASSES
    )
    blocks = [
        Block("Contact sheet", " ".join(notes), cards),
        Block(
            "Map",
            "The colours are suggested labels." if balance else "",
            plots=[plots.feature_map(*query.map_of(batch, pool), "picked")],
        ),
    ]
    if balance:
        blocks.insert(1, Block("Class balance", header=["Suggested label", "Picks"], rows=balance))
    sizes = {"pick": len(picks), "candidate": len(pool)}
    figures = {noun(size, name): f"{size:,}" for name, size in sizes.items()}
    Page("Images to label", f"Chosen by {query.name}.", figures, blocks, reading).write(path)


def _guess(pick: Selected) -> str:
    if not pick.predicted or pick.confidence is None:
        return f"{pick.rank}."
    return f"{pick.rank}. {pick.predicted}, {pick.confidence:.2f}"
