"""`fit_model`: a Model, and the out-of-fold scores that can calibrate it."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tau_probe.core.devices import CPU, on_device
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import require
from tau_probe.core.patches import PATCHES
from .batches import Batch, FittingSet
from .classifier import AnyClassifier, Classifier, ModelHead
from .clips import MIN_UNITS
from .cross_fit import cross_fit
from .diagnostics import (
    ClassesNotHeldOut,
    Diagnostic,
    Lack,
    UnansweredPicksLeftOut,
)
from .fit_data import NO_LABEL, FitData
from .held_out import HeldOut
from .junk import JunkLikeness, taught_to
from .model import FitSummary, Model
from .model_classes import model_classes, output_kind
from .outliers import suspects
from .patches.samples import with_patches
from .scorers import SCORERS, Scorer, ScorerChoice
from .scorers.joined_features import inner_output
from .scores import COLUMNS, Verdicts
from .settings import FitSettings
from .splits import Groups, Split, calibration_folds, find_groups


@dataclass(frozen=True)
class Fit:
    model: Model
    held_out: HeldOut  # the randomly sampled images, each scored by a fit that lacked its group
    lacks: Lack  # what keeps these images from showing a rate, apart from their number
    diagnostics: list[Diagnostic]
    fold_diagnostics: list[Diagnostic]  # These matter only if `held_out` sets a threshold.


def named_scorers(scorers: ScorerChoice | Mapping[str, Scorer]) -> Mapping[str, Scorer]:
    """Each under its kind's name. One that would clash with another column is `knn-2`."""
    if isinstance(scorers, Mapping):
        return scorers
    named: dict[str, Scorer] = {}
    for scorer in SCORERS.build_all(scorers):
        kind = SCORERS.name_of(type(scorer))
        name, number = kind, 1
        while name in named or name in Verdicts._fields or name in COLUMNS:
            number += 1
            name = f"{kind}-{number}"
        named[name] = scorer
    return named


def fit_model(
    images: Embeddings,
    scorers: ScorerChoice | Mapping[str, Scorer] = "auto",
    settings: FitSettings | None = None,
    *,
    trained_on: bool = False,
    sources: Tensor | None = None,
    with_layers: bool = False,
    device: torch.device = CPU,
) -> Fit:
    """The scorers are copied, and the model ends on `device`. It warns of nothing.

    With `trained_on`, the backbone learned from these images, so none is held out to calibrate,
    but those that `sources` says came later. The classifier reads the inner layers only if a scorer
    does, so that it asks nothing more of the images to score, unless it is fitted `with_layers`.
    """
    unfitted, settings = named_scorers(scorers), settings or FitSettings()
    with full_precision_gradients(device):
        if trained_on and sources is None:
            sources = torch.zeros(len(images), dtype=torch.long)
        data = FitData.of(images, settings.seed, sources)
        fit = on_device(
            lambda place: _fit(unfitted, data, settings, trained_on, with_layers, place),
            device,
            unfitted.values(),
        )
        fit.model.to(device).eval()
    return fit


@contextmanager
def full_precision_gradients(device: torch.device) -> Iterator[None]:
    """Undo a calling service's inference mode, no_grad and autocast."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
    ):
        yield


def _fit(
    unfitted: Mapping[str, Scorer],
    data: FitData,
    settings: FitSettings,
    trained_on: bool,
    with_layers: bool,
    device: torch.device,
) -> Fit:
    """The work is done on `device`, and the result comes back on the CPU."""
    task = _model_head_task(data, settings) if settings.uses_model_head else _linear_task(data)
    known, is_random = task.known.to(device), data.is_random
    scorers = {name: _prepared(name, scorer, known) for name, scorer in unfitted.items()}
    inputs = {"features"}.union(*(scorer.inputs for scorer in scorers.values()))
    classifier: AnyClassifier | None = task.head
    if task.classes and classifier is None:
        inner = inner_output(known)
        reads_inner = len(task.classes) > 1 and (with_layers or inner in inputs)
        classifier = Classifier(inner=inner if reads_inner else None)
    model = Model(scorers, settings.seed)
    groups = find_groups(known, data.images.rows)

    strays = torch.zeros(len(known), dtype=torch.bool)
    if not (settings.keep_strays or trained_on or PATCHES in known):
        # A few images from a new camera, or one clip, would look just like strays.
        in_main_source = data.sources == data.sources.mode().values
        eligible = is_random & groups.distinct & in_main_source & ~groups.is_frame
        strays = suspects(model.first_scorer, classifier, known, eligible, groups.leaders)
    parts = dict(scorers)
    if len(data.junk) and not taught_to(model.first_scorer, known, data.junk):
        model.junk = parts[JUNK] = _junk_scorer(model.first_scorer, known, data.junk)
    splits: list[Split] = []
    is_unseen = (data.sources > 0) | (not trained_on)
    if is_unseen.any() or len(data.junk) or any(scorer.tunes for scorer in scorers.values()):
        # No fit holds a stray's near-duplicates either, so each would be flagged, and all count.
        counted = groups._replace(distinct=groups.distinct | strays)
        folds = with_patches(known, calibration_folds(known, is_random, counted))
        splits = [Split(fitted, held) for fitted, held in folds]
    found = cross_fit(parts, classifier, known, splits, strays)

    model.classifier, model.classes, model.trained_on = classifier, task.classes, trained_on
    model.cpu()
    if classifier is not None:
        inputs |= classifier.inputs
    model.widths = {name: known[name].shape[-1] for name in sorted(inputs)}
    model.fitted_images = data.fitted_images
    model.summary = FitSummary(
        images=len(known),
        class_counts=data.class_counts(),
        left_out=dict(data.left_out),
        strays=[data.images.name(row) for row in strays.nonzero()[:, 0].tolist()],
        direction=found.directions,
    )

    rows = found.rows
    usable = ~strays[rows] & (not trained_on)
    scores = found.scores[: len(scorers)].clone()
    model.known_scores = scores[0, usable].sort().values
    if model.junk is not None:
        likeness = found.scores[-1]
        model.junk.match(likeness, scores[0])
        scores[0] = scores[0].maximum(model.junk.combine(likeness))
    # A suspected stray calibrates too, so that alpha holds if it belongs after all.
    held_out = HeldOut(
        scores, found.logits, task.targets[rows], groups.leaders[rows], data.sources[rows]
    )
    model.scale_confidence(held_out.logits[usable], held_out.targets[usable])
    return Fit(
        model,
        held_out[(is_unseen & is_random)[rows]],
        lacks="separate" if trained_on else _lacks(data, groups, rows),
        diagnostics=_data_diagnostics(data) + task.diagnostics + model.summary.diagnostics(),
        fold_diagnostics=_fold_diagnostics(data, groups, rows),
    )


@dataclass(frozen=True)
class _Task:
    """The classes to learn. Scorers number only those that have images, in `known.targets`."""

    known: FittingSet
    classes: list[str]
    targets: Tensor  # each row's index into `classes`, or -1
    head: ModelHead | None  # the backbone's own classifier, if it is to be used
    diagnostics: list[Diagnostic]


def _linear_task(data: FitData) -> _Task:
    if not data.classes:
        return _Task(data.known, [], torch.full_like(data.known.targets, -1), None, [])
    targets = data.known.targets.masked_fill(~data.known.is_labelled, -1)
    return _Task(data.known, data.classes, targets, None, [])


def _model_head_task(data: FitData, settings: FitSettings) -> _Task:
    classes, diagnostics = model_classes(data.images, settings.classes)
    known, head = data.known, ModelHead(output_kind(data.images))
    if data.classes:
        head.fitted = torch.tensor([classes.index(name) for name in data.classes])
        targets = head.fitted[known.targets].masked_fill(~known.is_labelled, -1)
        return _Task(known, classes, targets, head, diagnostics)
    # With no labels, the scorers learn the classes that the model predicts.
    head.fitted, predicted = head.logits(known["logits"]).argmax(1).unique(return_inverse=True)
    known = replace(known, targets=predicted, classes=len(head.fitted))
    return _Task(known, classes, torch.full_like(predicted, -1), head, diagnostics)


def _prepared(name: str, scorer: Scorer, known: FittingSet) -> Scorer:
    require(
        known.classes >= scorer.min_classes,
        f"{name} needs at least {scorer.min_classes} labelled classes, and the data has "
        f"{known.classes}. Add class folders or labels, or use `auto`.",
    )
    return copy.deepcopy(scorer).prepared(known)


def _junk_scorer(first: Scorer, known: FittingSet, junk: Embeddings) -> JunkLikeness:
    """It reads the pooled outputs that the first scorer does."""
    names = (first.inputs | {"features"}) - {PATCHES}
    pooled = sorted(name for name in names if known[name].ndim == 2)
    return JunkLikeness(pooled, Batch(junk.outputs).to(known.device))


def _data_diagnostics(data: FitData) -> list[Diagnostic]:
    return [UnansweredPicksLeftOut(data.left_out[NO_LABEL])] if NO_LABEL in data.left_out else []


def _has_few_scenes(groups: Groups) -> bool:
    """Whether most images lie in a few tight clumps. They may be products, or still scenes."""
    count = len(groups.leaders)
    return sum(groups.oversized) > count / 2 > int(groups.is_frame.sum())


def _lacks(data: FitData, groups: Groups, held_rows: Tensor) -> Lack:
    random_leaders = groups.leaders[data.is_random]
    are_dependent = len(random_leaders.unique()) < len(random_leaders)
    held_units = groups.leaders[held_rows[data.is_random[held_rows]]].unique()
    if are_dependent and len(held_units) < MIN_UNITS:
        return "units"
    if _has_few_scenes(groups):
        return "scenes"
    return "" if data.is_random.all() else "random"


def _fold_diagnostics(data: FitData, groups: Groups, held_rows: Tensor) -> list[Diagnostic]:
    targets = data.known.targets
    held_classes = set(targets[held_rows].tolist())
    # A large set's one hold-out may miss a class by chance, which is no fault of that class.
    never_held = [
        name
        for index, name in enumerate(data.classes)
        if index not in held_classes and len(groups.leaders[targets == index].unique()) == 1
    ]
    return [ClassesNotHeldOut(never_held)] if never_held else []
