"""The report on an evaluation."""

from collections.abc import Mapping
from typing import Any

from tau_probe.core.files import PathLike
from tau_probe.data.unreadable import Unreadable
from tau_probe.detect.evaluation import Measured
from tau_probe.encode.pipeline import Chunk
from tau_probe.probe.probe import Probe
from . import plots, score
from .classification import answer_blocks
from .digest import PoolDigest
from .page import Block
from .tables import classification_table, detection_table


def write_evaluation_report(
    path: PathLike,
    probe: Probe,
    result: dict[str, Any],
    known: Measured,
    ood: Mapping[str, Measured],
    shifted: Mapping[str, Measured],
    unreadable: list[Unreadable],
) -> None:
    sets = {"id": known, **ood, **shifted}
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
    for index, scorer in enumerate(probe.scorers if ood else []):
        others = {name: data.scores[:, index] for name, data in ood.items()}
        charts.append(plots.roc_curves(known.scores[:, index], others, scorer))
    tables = {"Detection": detection_table(result), "Classification": classification_table(result)}
    blocks = [
        Block(title, header=head, rows=rows) for title, (head, rows) in tables.items() if rows
    ]
    blocks += answer_blocks(result)
    blocks += [Block("Plots", plots=charts), *score.galleries(probe, digest, probe.alpha)]
    score.page_on(probe, "Evaluation", {}, blocks + score.unreadable(digest)).write(path)
