"""The report on an evaluation."""

from collections.abc import Iterator, Mapping
from typing import Any

from tau_probe.core.files import PathLike
from tau_probe.core.rows import Row
from tau_probe.data.unreadable import Unreadable
from tau_probe.detect.evaluation import Measured
from tau_probe.encode.pipeline import Chunk
from tau_probe.probe.probe import Probe
from . import plots, score
from .classification import risk_curves
from .digest import PoolDigest
from .eval_tables import evaluation_tables, units
from .page import Block, Card

_SHOWN = 24  # images for each kind of mistake
_MAX_FILES = 1000  # likewise, by name: a bound on the size
# By the first word of a table's title.
_TERMS = {
    "Detection": "In %. False alarms (known images flagged) and caught (unfamiliar images flagged) "
    "are at alpha. AUROC is 50 for a guess and 100 at best.",
    "Classification": "Accuracy, ECE and flagged are in %. ECE is the gap between confidence and "
    "accuracy; for it, NLL and Brier, lower is better.",
    "By": "In %, apart from the number of images.",
    "Sets": "In %, apart from set size, which is in classes.",
    "Risk": "The error in %, if only this share of the images is accepted.",
}
_MISTAKES = {
    "wrong label": ("Wrong predictions", "the most confident"),
    "missed": ("Unfamiliar images that passed", "the lowest scores"),
    "false alarm": ("Known images that were flagged", "the highest scores"),
}


def write_evaluation_report(
    path: PathLike,
    probe: Probe,
    result: dict[str, Any],
    known: Mapping[str, Measured],
    ood: Mapping[str, Measured],
    mistakes: list[tuple[Row, dict[str, Any]]],
    unreadable: list[Unreadable],
) -> None:
    """Of two probes, the plots and pictures are the first one's."""
    sets = {**known, **ood}
    digest = PoolDigest()
    for data in sets.values():
        chunk = Chunk.of(data.embeddings)
        digest.add(probe.detector.score(data.embeddings), chunk)
    for each in unreadable:
        digest.unreadable.add(each.first, each.count)
    threshold = probe.detector.calibration.threshold()
    charts = [plots.histogram({name: data.scores[:, 0] for name, data in sets.items()}, threshold)]
    charts.append(score.pool_map(probe, digest, probe.alpha))
    labelled = {
        name: (data.probabilities, data.targets) for name, data in sets.items() if len(data.targets)
    }
    if labelled:
        charts.append(plots.reliability(labelled))
    if series := risk_curves(result):
        charts.append(plots.curves("Error among the accepted images", "share accepted", series))
    for index, scorer in enumerate(probe.scorers if ood else []):
        others = {name: data.scores[:, index] for name, data in ood.items()}
        charts.append(plots.roc_curves(known["id"].scores[:, index], others, scorer))
    blocks = [Block("Figures", f"{units(result)} `id` is the known test set.")]
    blocks += [
        Block(title, _explained(title), header=header, rows=rows, minor=True)
        for title, (header, rows) in evaluation_tables(result).items()
    ]
    whose = "Those of A, from here on." if "against" in result else ""
    blocks += [Block("Plots", whose, plots=charts), *_mistake_blocks(mistakes)]
    blocks += score.galleries(probe, digest, probe.alpha)
    page = score.page_on(probe, "Evaluation", {}, blocks + score.unreadable(digest))
    page.lines = [result["verdict"]]
    page.write(path)


def _explained(title: str) -> str:
    return _TERMS.get(title.removeprefix("A: ").removeprefix("B: ").split()[0], "")


def _mistake_blocks(mistakes: list[tuple[Row, dict[str, Any]]]) -> Iterator[Block]:
    for kind, (title, order) in _MISTAKES.items():
        found = [(row, record) for row, record in mistakes if record["mistake"] == kind]
        cards = [Card(row.path, row.hash, _captions(record)) for row, record in found[:_SHOWN]]
        block = Block(f"{title}: {len(found):,}", cards=cards)
        if len(found) > _SHOWN:
            block.note = f"The first {_SHOWN}, from {order}."
            block.files = [row.path for row, _ in found[:_MAX_FILES] if row.path]
            is_all = len(found) <= _MAX_FILES
            block.files_title = "All their files" if is_all else f"The first {_MAX_FILES:,} files"
        if cards:
            yield block


def _captions(record: dict[str, Any]) -> list[str]:
    lines = [record["label"] or record["data"]]
    if record["predicted"]:
        lines.append(f"predicted {record['predicted']}, {record['confidence']:.2f}")
    if record["p_value"] is not None:
        lines.append(f"p = {record['p_value']:.2g}")
    return lines
