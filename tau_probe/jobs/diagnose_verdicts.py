"""The later passes of `diagnose`: each image's verdict, and then its group."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.active.reservoir import Reservoir
from tau_probe.active.strategies.filters import like_junk
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core import progress
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.detect.detector import Detector
from tau_probe.detect.lookalikes import MAX_CLUSTERED, Grouper
from tau_probe.diagnosis.accuracy import likely_accuracy
from tau_probe.diagnosis.groups import set_groups
from tau_probe.diagnosis.judge import Judge, Verdicts
from tau_probe.diagnosis.known_images import KnownImages
from tau_probe.diagnosis.result import KNOWN, NEW, SHIFTED, Diagnosis
from .diagnose_pool import ScoredPool

# Shares of the images called known that seem to be new, and the fewest images that can show one.
_MANY_MISSED, _MOSTLY_MISSED, _ENOUGH = 0.3, 0.8, 30


def diagnosis_of(
    detector: Detector, known: KnownImages, pool: ScoredPool, preprocessing: Preprocessing
) -> tuple[Diagnosis, Tensor]:
    """The diagnosis, and the summed unit features of each group by its number."""
    own_p_value = torch.from_numpy(pool.p_value[pool.sample_rows])
    judge = Judge(detector, known, pool.sample, own_p_value, preprocessing)
    found = Diagnosis(
        pool.path,
        novelty=np.full(len(pool.path), np.nan),
        p_value=np.where(pool.is_fitted, 1, np.nan),
        verdict=[KNOWN if is_fitted else None for is_fitted in pool.is_fitted],
        group=[None] * len(pool.path),
        label=list(pool.label),
        confidence=pool.confidence.copy(),
        error=pool.error,
        places=pool.places,
        alpha=detector.alpha,
        shifted=judge.shifted,
        causes=judge.causes,
        fitted=int(pool.is_fitted.sum()),
        notes=_notes(detector, known, judge),
    )
    chance = pool.confidence.copy()  # that the probe's own label is right
    is_moved = np.zeros(len(found), bool)
    new_images = Reservoir(MAX_CLUSTERED, detector.model.seed)
    with progress.task("Diagnosing", pool.error.count("") - found.fitted) as advance:
        for rows, batch in pool:
            own = (torch.from_numpy(column[rows]) for column in (pool.score, pool.p_value))
            judged = judge(batch, *own)
            found.novelty[rows], found.p_value[rows] = judged.novelty, judged.p_value
            is_moved[rows] = judged.is_moved
            verdicts = np.where(judged.is_shifted, SHIFTED, np.where(judged.is_flagged, NEW, KNOWN))
            for row, verdict in zip(rows, verdicts.tolist(), strict=True):
                found.verdict[row] = verdict
            if len(known.classes) > 1:
                _relabel(found, chance, rows, judged, known.classes)

            new_rows = rows[verdicts == NEW]
            features = judge.without_shift(batch, judged.is_moved)[verdicts == NEW]
            is_junk = like_junk(features, known.junk.features, known.images.features)
            for row in new_rows[is_junk.numpy()]:
                found.label[row], found.confidence[row] = JUNK, np.nan
            new_images.add(Embeddings(features), [str(row) for row in new_rows], new_rows)
            advance(len(batch))
    # The images that the probe holds are the least novel of all.
    found.novelty[pool.is_fitted] = np.nanmin(found.novelty, initial=0)

    centres = _group(found, pool, judge, known, new_images, is_moved)
    _add_rates(found, pool, judge, detector, chance)
    return found, centres


def _relabel(
    found: Diagnosis, chance: np.ndarray, rows: np.ndarray, judged: Verdicts, classes: list[str]
) -> None:
    """Give the images that have the shift's look the class that they get without it."""
    numbers = {name: number for number, name in enumerate(classes)}
    for place in judged.is_moved.nonzero()[:, 0].tolist():
        row, probabilities, best = rows[place], judged.probabilities[place], judged.label[place]
        own = numbers.get(found.label[row] or "")
        chance[row] = 0 if own is None else probabilities[own]
        found.label[row], found.confidence[row] = classes[best], probabilities[best]


def _group(
    found: Diagnosis,
    pool: ScoredPool,
    judge: Judge,
    known: KnownImages,
    new_images: Reservoir,
    is_moved: np.ndarray,
) -> Tensor:
    is_new = np.array([verdict == NEW for verdict in found.verdict])
    look_alikes, rivals = np.zeros(len(found), int), []
    if is_new.any():
        # Held-out images are grouped too, to show how large a group of false alarms gets.
        held = judge.false_alarms()
        sample = new_images.result()[0].features
        grouper = Grouper(torch.cat([sample, held]) if len(held) else sample, known.images.features)
        rivals = grouper(held).tolist()
        for rows, batch in pool:
            features = judge.without_shift(batch, torch.from_numpy(is_moved[rows]))
            look_alikes[rows[is_new[rows]]] = grouper(features[is_new[rows]])
    set_groups(found, look_alikes, rivals, judge)
    numbers = torch.tensor([number or 0 for number in found.group])
    centres = torch.zeros(len(found.groups) + 1, pool.sample.features.shape[1])
    for rows, batch in pool if found.groups else []:
        centres.index_add_(0, numbers[rows], F.normalize(batch.features))
    return centres


def _add_rates(
    found: Diagnosis, pool: ScoredPool, judge: Judge, detector: Detector, chance: np.ndarray
) -> None:
    calibration, verdicts = detector.calibration, np.array(found.verdict, object)
    is_flagged = (verdicts == NEW) | (verdicts == SHIFTED)
    judged = pool.error.count("") - found.fitted
    found.needs_labels = judge.exceeds_chance(torch.from_numpy(found.p_value[is_flagged]), judged)
    rows = ((verdicts == KNOWN) | (verdicts == SHIFTED)) & ~pool.is_fitted
    if found.shifted:
        total = rows.sum() + judged * (judge.stands_for - 1)  # A service keeps every flagged image.
        found.false_alarms = float(calibration.flags(pool.p_value[rows]).sum() / max(total, 1))
    if found.shifted or not calibration.rate_diagnostics():
        found.rates_hold = not found.shifted
    if judge.stands_for > 1:
        found.notes.append(
            f"A service kept these out of about {judged * judge.stands_for:,.0f} images, mostly "
            "because it flagged them. Groups and shifts are judged against that number, and "
            "accuracy is not estimated."
        )
        return
    # Half of the known images' p-values lie above one half, and few of the new ones'.
    missed = 1 - 2 * (1 - found.alpha) * (found.p_value[rows] > 0.5).sum() / max(rows.sum(), 1)
    if found.needs_labels and not found.shifted and missed > _MANY_MISSED and rows.sum() >= _ENOUGH:
        found.notes.append(
            f"Roughly {min(missed, 1):.0%} of the images called known may be new ones that were "
            "missed. Diagnose again after `update`."
        )
        if missed > _MOSTLY_MISSED:  # There may be no image of a known class to be right about.
            return
    found.accuracy = likely_accuracy(
        calibration,
        pool.confidence[rows],
        chance[rows],
        verdicts[rows] == SHIFTED,
        judge.independent,
    )


def _notes(detector: Detector, known: KnownImages, judge: Judge) -> list[str]:
    notes = []
    if judge.suspected:
        notes.append(
            f"The new images also show {' and '.join(judge.suspected)}, which can hide a known "
            "class. Look at them before you add a class."
        )
    if judge.may_miss_new:
        notes.append(
            "The known kinds are so alike that a new one can pass for shifted. Diagnose again "
            "after `update`."
        )
    if detector.model.locates:
        notes.append("Each image is judged alone, by the probe's search for small defects.")
    elif known.splits and not judge.uses_pool:
        notes.append("Each image is judged alone, as by `score`: too few are distinct and unseen.")
    elif not judge.uses_pool:
        notes.append(
            "Each image is judged alone, as by `score`: the probe keeps too few random, held-out "
            "images to compare with a pool. Fit it again, on more images."
        )
    return notes
