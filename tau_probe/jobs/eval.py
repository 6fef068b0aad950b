"""How well a probe detects and classifies on the user's own images."""

from collections.abc import Iterator
from typing import Any

from tau_probe.core.errors import require
from tau_probe.core.files import PathLike, check_apart, check_not_an_input, check_report_output
from tau_probe.data.datasets.masks import Masks
from tau_probe.data.input_types import Images, ImageSets, named_sets
from tau_probe.data.tables.writer import check_table_output
from tau_probe.data.unreadable import Unreadable
from tau_probe.detect.conformal.classifier import DEFAULT_COVERAGE
from tau_probe.detect.diagnostics import warn_of
from tau_probe.encode.reader import Reader
from tau_probe.probe.probe import Probe, scoring_request
from tau_probe.report.verdict import comparison_verdict, verdict
from .eval_differences import differences
from .eval_masks import masks_for, sets_in
from .eval_mistakes import COLUMNS, mistakes_of, write_mistakes
from .eval_sets import ID, ScoredSets
from .eval_slices import check_column, check_listed_column, figures_by


def evaluate(
    probe: Probe,
    known: Images,
    ood: ImageSets | None = None,
    *,
    shift: ImageSets | None = None,
    masks: PathLike | None = None,
    by: str | None = None,
    against: Probe | None = None,
    mistakes: PathLike | None = None,
    report: PathLike | None = None,
    root: PathLike | None = None,
    fps: float | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Compare held-out `known` images with each `ood` set, and classify `known` and `shift`.

    Args:
        probe: The probe to measure.
        known: Known images that it was not fitted on, with or without labels. Those of a class
            that the probe lacks count as unfamiliar. An MVTec or VisA object's folder gives `ood`
            and `masks` too.
        ood: Unfamiliar images: one data set, a list of paths, or a dict from names to data sets.
        shift: Known classes under a shift, in the same forms.
        masks: A folder of the `ood` images' masks, which adds `pixel_auroc` and `pro`.
        by: A column of the data, or `label`, `group` or `folder`. It adds the figures for each of
            its values, under `by`.
        against: A second probe. It adds its own result under `against`, and `differences`.
        mistakes: A table to write, of the wrong labels, missed images and false alarms.
        report: An HTML file to write.
        root: What paths in tables are relative to.
        fps: Frames to take from each second of a video; 2 by default.
        seed: Of the bootstrap.

    Returns:
        What `tau-probe eval --json` prints. Its `verdict` is the result in a line.

    Examples:
        >>> evaluate(probe, "test/", "novel/")["detection"][0]["auroc"]
        1.0
    """
    check_report_output(report)
    known, ood, own_masks = sets_in(known, ood)
    inside, outside = {ID: known}, named_sets(ood)
    require(ID not in named_sets(shift), f"{ID!r} names the known images. Rename that set.")
    inside |= named_sets(shift)
    if mistakes is not None:
        check_not_an_input(mistakes, [*inside.values(), *outside.values()])
        check_table_output(mistakes, own_columns=COLUMNS)
        check_apart(mistakes, report)
    require(
        against is None
        or not any(isinstance(data, Iterator) for data in [*inside.values(), *outside.values()]),
        "Each probe reads the images, and an iterator can be read only once. Pass a list.",
    )

    any_maps = any(each.detector.model.locates for each in (probe, against) if each is not None)

    def measured(each: Probe) -> tuple[ScoredSets, list[Unreadable], dict[str, Any]]:
        # A probe with no maps can still be compared with one that has them.
        folder = masks if each.detector.model.locates or not any_maps else None
        sets, unreadable = _scored(each, inside, outside, folder, own_masks, by, root, fps)
        return sets, unreadable, _result(sets, by, seed)

    sets, unreadable, result = measured(probe)
    by_probe = {"A": sets}
    if against is not None:
        by_probe["B"], _, result["against"] = measured(against)
        result["differences"] = differences(sets, by_probe["B"])
        result["verdict"] = comparison_verdict(result["differences"])
    if mistakes is None and report is None:
        return result
    wrong = {name: mistakes_of(each) for name, each in by_probe.items()}
    if mistakes is not None:
        write_mistakes(mistakes, wrong, root)
    if report is not None:
        from tau_probe.report.eval import write_evaluation_report

        write_evaluation_report(
            report, probe, result, sets.known, sets.unfamiliar, wrong["A"], unreadable
        )
    return result


def _scored(
    probe: Probe,
    inside: dict[str, Any],
    outside: dict[str, Any],
    mask_folder: PathLike | None,
    own_masks: Masks,
    by: str | None,
    root: PathLike | None,
    fps: float | None,
) -> tuple[ScoredSets, list[Unreadable]]:
    def readers(sets: dict[str, Any], labelled: bool) -> dict[str, Reader]:
        return {
            name: Reader(data, labelled=labelled, root=root, fps=fps).require_images()
            for name, data in sets.items()
        }

    known, unfamiliar = readers(inside, labelled=True), readers(outside, labelled=False)
    every = [*known.values(), *unfamiliar.values()]
    if by is not None:
        check_listed_column(by, every)
    detector, request = probe.detector, scoring_request(probe.detector)
    sets = ScoredSets(detector, masks=masks_for(detector, mask_folder, own_masks, unfamiliar))
    for name, reader in known.items():
        sets.add_known(name, reader.read(probe.encoder, request))
    for name, reader in unfamiliar.items():
        sets.add_unfamiliar(name, reader.read(probe.encoder, request))
    if by is not None:
        scored = [*sets.known.values(), *sets.unfamiliar.values()]
        check_column(by, (row for data in scored for row in data.embeddings.rows))
    warn_of(detector.calibration.flag_diagnostics())
    return sets, [reader.unreadable for reader in every]


def _result(sets: ScoredSets, by: str | None, seed: int) -> dict[str, Any]:
    detector = sets.detector
    by_set = {
        name: sets.detection(name, sets.known[sets.baseline(name)], data, seed)
        for name, data in sets.unfamiliar.items()
    }
    require(
        all("pro" in by_set[name][0] for name in sets.masks),
        "The masks mark nothing. A defect is any colour but the background's.",
    )
    result: dict[str, Any] = {
        "alpha": detector.alpha,
        "coverage": detector.calibration.coverage or DEFAULT_COVERAGE,
        "max_error": detector.calibration.max_error,
        "id_images": len(sets.known[ID]),
        "new_classes": sets.new_classes(),
        "detection": [row for of_scorer in zip(*by_set.values(), strict=True) for row in of_scorer],
        "classification": [sets.classification(name, data) for name, data in sets.known.items()],
    }
    if by is not None:
        result["by"] = figures_by(by, sets, seed)
    return {"verdict": verdict(result), **result}
