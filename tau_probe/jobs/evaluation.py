"""How well a probe detects and classifies on the user's own images."""

import os
from collections.abc import Mapping
from typing import Any

from tau_probe.core import metrics
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError, some, warn
from tau_probe.core.files import PathLike, check_writable
from tau_probe.detect.measuring import Measured, flagged_share, measure
from tau_probe.detect.state import State
from tau_probe.encode.reader import Reader
from tau_probe.probe.probe import Probe


def evaluate(
    probe: Probe,
    known: Any,
    ood: Any = None,
    *,
    shift: Any = None,
    report: PathLike | None = None,
    root: PathLike | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Compare held-out `known` images with each `ood` set, and classify `known` and `shift`.

    `ood` and `shift` are one data set, a list of paths, or a dict from names to data sets. The
    result is what `tau-probe eval --json` prints.
    """
    if report is not None:
        check_writable(report)
    state = probe._state

    def readers(sets: Any, labelled: bool) -> dict[str, Reader]:
        return {
            name: Reader(data, labelled=labelled, root=root).require_images()
            for name, data in named_sets(sets).items()
        }

    def measured(name: str, reader: Reader) -> Measured:
        return measure(state, reader.read(probe._encoder, probe._request()), name)

    listed = readers({"id": known}, True), readers(ood, False), readers(shift, True)
    inside, outside, shifted = ({n: measured(n, r) for n, r in each.items()} for each in listed)
    for name, other in outside.items():
        _check_apart(inside["id"].embeddings, other.embeddings, name)
    if shortfall := state.shortfall(state.alpha):
        warn(shortfall)
    result = {
        "alpha": state.alpha,
        "id_images": len(inside["id"].scores),
        "detection": [
            _detection(state, index, name, inside["id"], other, seed)
            for index in range(len(probe.scorers))
            for name, other in outside.items()
        ],
        "classification": [
            _classification(state, name, data) for name, data in [*inside.items(), *shifted.items()]
        ],
    }
    if report is not None:
        from .report.evaluation import write_evaluation_report

        failed = [pair for each in listed for reader in each.values() for pair in reader.unreadable]
        write_evaluation_report(report, probe, result, inside["id"], outside, shifted, failed)
    return result


def named_sets(sets: Any) -> dict[str, Any]:
    if sets is None or isinstance(sets, Mapping):
        return dict(sets or {})
    listed = sets if isinstance(sets, list | tuple) else [sets]
    if not all(isinstance(entry, str | os.PathLike) for entry in listed):
        return {"data": sets}
    names = [os.path.basename(os.path.abspath(entry)) for entry in listed]
    clash = len({*names, "id"}) <= len(names)
    return dict(zip(map(os.fspath, listed) if clash else names, listed, strict=True))


def _check_apart(known: Embeddings, other: Embeddings, name: str) -> None:
    inside = set(known.identities())
    if shared := [other.name(i) for i, key in enumerate(other.identities()) if key in inside]:
        raise TauProbeError(f"{len(shared):,} images are in both --id and {name}: {some(shared)}.")


def _detection(
    state: State, scorer: int, name: str, known: Measured, other: Measured, seed: int
) -> dict[str, Any]:
    pair = known.scores[:, scorer], other.scores[:, scorer]
    low, high = metrics.auroc_interval(*pair, seed)
    return {
        "scorer": list(state.head.scorers)[scorer],
        "ood": name,
        "images": len(other.scores),
        "auroc": metrics.auroc(*pair),
        "auroc_low": low,
        "auroc_high": high,
        "aupr": metrics.aupr(*pair),
        "fpr95": metrics.fpr_at_95_tpr(*pair),
        "false_alarm": flagged_share(state, known, scorer),
        "detected": flagged_share(state, other, scorer),
    }


def _classification(state: State, name: str, data: Measured) -> dict[str, Any]:
    quality: Mapping[str, float | None] = dict.fromkeys(("accuracy", "ece", "nll", "brier"))
    if len(data.targets):
        quality = metrics.classification(data.probabilities, data.targets)
    return {
        "data": name,
        "images": len(data.scores),
        **quality,
        "flagged": flagged_share(state, data),
    }
