"""How well a probe detects and classifies on the user's own images."""

from collections.abc import Mapping
from typing import Any

from tau_probe.core import metrics
from tau_probe.core.arguments import argument
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError, some
from tau_probe.core.files import PathLike, check_report_output
from tau_probe.data.input_types import Images, ImageSets, named_sets
from tau_probe.detect.conformal.classifier import DEFAULT_COVERAGE
from tau_probe.detect.detector import Detector
from tau_probe.detect.diagnostics import warn_of
from tau_probe.detect.evaluation import Measured, decision_metrics, flagged_share, score_test_set
from tau_probe.encode.reader import Reader
from tau_probe.probe.probe import Probe, scoring_request
from .eval_masks import located, masks_for, sets_in


def evaluate(
    probe: Probe,
    known: Images,
    ood: ImageSets | None = None,
    *,
    shift: ImageSets | None = None,
    masks: PathLike | None = None,
    report: PathLike | None = None,
    root: PathLike | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Compare held-out `known` images with each `ood` set, and classify `known` and `shift`.

    Args:
        probe: The probe to measure.
        known: Known images that it was not fitted on, with or without labels. An MVTec or VisA
            object's folder gives `ood` and `masks` too.
        ood: Unfamiliar images: one data set, a list of paths, or a dict from names to data sets.
        shift: Known classes under a shift, in the same forms.
        masks: A folder of the `ood` images' masks, which adds `pixel_auroc` and `pro`.
        report: An HTML file to write.
        root: What paths in tables are relative to.
        seed: Of the bootstrap.

    Returns:
        What `tau-probe eval --json` prints.

    Examples:
        >>> evaluate(probe, "test/", "novel/")["detection"][0]["auroc"]
        1.0
    """
    check_report_output(report)
    detector = probe.detector
    known, ood, own_masks = sets_in(known, ood)

    def readers(sets: Any, labelled: bool) -> dict[str, Reader]:
        return {
            name: Reader(data, labelled=labelled, root=root).require_images()
            for name, data in named_sets(sets).items()
        }

    def scored(sets: dict[str, Reader], *, unfamiliar: bool = False) -> dict[str, Measured]:
        found = {}
        for name, reader in sets.items():
            images = reader.read(probe.encoder, scoring_request(detector))
            found[name] = score_test_set(detector, images, name, unfamiliar=unfamiliar)
        return found

    known_readers = readers({"id": known}, labelled=True)
    ood_readers = readers(ood, labelled=False)
    shift_readers = readers(shift, labelled=True)
    marked = masks_for(detector, masks, own_masks, ood_readers)
    inside = scored(known_readers)
    outside, shifted = scored(ood_readers, unfamiliar=True), scored(shift_readers)
    for name, other in outside.items():
        _check_apart(inside["id"].embeddings, other.embeddings, name)
    warn_of(detector.calibration.flag_diagnostics())
    detection = []
    for scorer in range(len(probe.scorers)):
        for name, other in outside.items():
            detection.append(_detection(detector, scorer, name, inside["id"], other, seed))
            if scorer == 0 and name in marked:  # Only the first scorer gives maps.
                detection[-1] |= located(inside["id"], other, marked[name])
    result = {
        "alpha": detector.alpha,
        "coverage": detector.calibration.coverage or DEFAULT_COVERAGE,
        "max_error": detector.calibration.max_error,
        "id_images": len(inside["id"].scores),
        "detection": detection,
        "classification": [
            _classification(detector, name, data)
            for name, data in [*inside.items(), *shifted.items()]
        ],
    }
    if report is not None:
        from tau_probe.report.eval import write_evaluation_report

        every = [*known_readers.values(), *ood_readers.values(), *shift_readers.values()]
        failed = [reader.unreadable for reader in every]
        write_evaluation_report(report, probe, result, inside["id"], outside, shifted, failed)
    return result


def _check_apart(known: Embeddings, other: Embeddings, name: str) -> None:
    inside = set(known.identities())
    if shared := [other.name(i) for i, key in enumerate(other.identities()) if key in inside]:
        ours = argument("known", flag="--id")
        raise TauProbeError(
            f"{len(shared):,} images are in both {ours} and {name}: {some(shared)}."
        )


def _detection(
    detector: Detector, scorer: int, name: str, known: Measured, other: Measured, seed: int
) -> dict[str, Any]:
    pair = known.scores[:, scorer], other.scores[:, scorer]
    low, high = metrics.auroc_interval(*pair, seed)
    return {
        "scorer": list(detector.scorers)[scorer],
        "ood": name,
        "images": len(other.scores),
        "auroc": metrics.auroc(*pair),
        "auroc_low": low,
        "auroc_high": high,
        "aupr": metrics.aupr(*pair),
        "fpr95": metrics.fpr_at_95_tpr(*pair),
        "false_alarm": flagged_share(detector, known, scorer),
        "detected": flagged_share(detector, other, scorer),
    }


def _classification(detector: Detector, name: str, data: Measured) -> dict[str, Any]:
    quality: Mapping[str, float | None] = dict.fromkeys(("accuracy", "ece", "nll", "brier"))
    if len(data.targets):
        quality = metrics.classification(data.probabilities, data.targets)
    flagged = flagged_share(detector, data)
    return {
        "data": name,
        "images": len(data.scores),
        **quality,
        "flagged": flagged,
    } | decision_metrics(detector, data)
