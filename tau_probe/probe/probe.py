"""The public Probe."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

from torch import nn

from tau_probe.backbones import loader
from tau_probe.backbones.spec import BackboneSpec
from tau_probe.core.arguments import argument
from tau_probe.core.embeddings import JUNK, Embeddings, Features, Labels, as_embeddings
from tau_probe.core.errors import TauProbeError, require, warn
from tau_probe.core.files import PathLike, expanded
from tau_probe.core.labels import normalise_labels
from tau_probe.core.patches import PATCHES
from tau_probe.data.datasets.inspection_sets import training_part
from tau_probe.data.input_types import Images
from tau_probe.detect.conformal.drift import DriftMonitor
from tau_probe.detect.detector import Detector
from tau_probe.detect.diagnostics import warn_of
from tau_probe.detect.scorers import Scorer, ScorerChoice
from tau_probe.detect.scores import Scores, with_failures
from tau_probe.detect.settings import DetectorOptions
from tau_probe.encode.compatibility import check_same_backbone
from tau_probe.encode.encoder import Encoder
from tau_probe.encode.pipeline import Chunk, Request
from tau_probe.encode.reader import Reader
from tau_probe.runtime.settings import Runtime
from . import storage
from .attached import Attached
from .description import describe
from .encoder_choice import choose_encoder
from .encoder_options import EncoderOptions, EncoderSettings, LoadOptions, LoadSettings
from .inspection import with_inspection
from .kept_patches import with_patches
from .own_framing import with_own_framing
from .own_model import (
    configured_classes,
    has_own_head,
    may_have_trained_on,
    training_diagnostics,
    with_features_before_head,
)
from .thumbnails import thumbnails
from .zero_shot import detector_for_names


class FitOptions(DetectorOptions, EncoderOptions, total=False):
    """`DetectorOptions` and `EncoderOptions` together."""


class Probe:
    """An `Encoder` and a `Detector`: says how unfamiliar images are.

    Make one with `fit`, `fit_features` or `load`.

    Attributes:
        encoder: Images to embeddings. None for a probe fitted on bare features.
        detector: Embeddings to scores.

    Examples:
        >>> Probe.fit("train/", backbone=model).save("my-probe")
        >>> Probe.load("my-probe", backbone=model).score("test/red/r000.png").label
        ['red']
    """

    def __init__(
        self, encoder: Encoder | None, detector: Detector, revision: storage.Revision | None = None
    ) -> None:
        self.encoder, self.detector = encoder, detector
        self.revision = revision  # of a loaded probe, so that `save` notices another's save

    @classmethod
    def fit(
        cls,
        data: Images | None = None,
        labels: Labels | None = None,
        *,
        scorer: ScorerChoice = "auto",
        alpha: float = 0.05,
        calibration: Images | None = None,
        trained_on: bool | None = None,
        negatives: Sequence[str] | None = None,
        inspect: bool = False,
        pooled_only: bool = False,
        root: PathLike | None = None,
        fps: float | None = None,
        strict: bool = False,
        **options: Unpack[FitOptions],
    ) -> "Probe":
        """Learn what known images look like.

        Args:
            data: Folders, tables, stored embeddings, or images in memory.
            labels: One for each image, in place of the data's own.
            scorer: Names such as `"auto,knn:k=5"`, or `Scorer` instances.
            alpha: The share of known images to flag.
            calibration: Other known images, to set the threshold on.
            trained_on: Whether the backbone learned from these images. If so, there is no
                threshold without `calibration`. That is assumed for a checkpoint, a trained
                encoder, and a network with a head for these classes.
            negatives: With `classes` and no data, names of what does not belong.
            inspect: Look for small defects and wrong parts, and map them. The scorer `inspect`
                comes first, in place of `auto`.
            pooled_only: Use the pooled features alone, so that `score_features` takes an array.
            root: What paths in tables are relative to, if not their own folder.
            fps: Frames to take from each second of a video; 2 by default.
            strict: Fail at the first unreadable image, instead of leaving it out.
            **options: How to fit the detector, which backbone to use, and how to run it. With no
                data, `classes` are names to fit from, with a CLIP backbone.

        Returns:
            The fitted probe.
        """
        for_detector, for_encoder = _split(options)
        # Without the model's own head to name, `classes` are names to fit from.
        names = (
            None if for_detector.get("classifier") == "model" else for_detector.pop("classes", None)
        )
        detector = Detector(with_inspection(scorer) if inspect else scorer, alpha, **for_detector)
        detector.to(for_encoder.torch_device())
        read = partial(Reader, root=root, fps=fps, strict=strict)
        held = None if calibration is None else read(calibration, labelled=True)
        if names is not None:
            require(
                data is None and list(detector.scorers) == ["auto"],
                "Class names alone make the probe: pass no data or scorer. To name your own "
                f"model's classes, add {argument('classifier', 'model')}.",
            )
            return cls(*_from_names(names, negatives, detector, held, for_encoder))
        require(
            not negatives,
            f"Pass {argument('negatives')} with {argument('classes')}, CLIP and no data.",
        )
        require(data is not None, "Pass the images to fit on, or class names as `classes`.")
        fitting = read(training_part(data), labelled=labels is None).require_images()
        request = fitting_request(detector, pooled_only=pooled_only)
        settings = detector.settings
        if settings.uses_model_head:
            for_encoder = with_features_before_head(for_encoder)
        encoder = choose_encoder(fitting, for_encoder, to_fit=request)
        if settings.uses_model_head and encoder and for_encoder.resize is None:
            encoder = with_own_framing(encoder, has_stored=bool(fitting.stored()))
        spec = encoder.spec if encoder else None
        head = {"logits"} if has_own_head(spec) else set()
        labels = None if labels is None else normalise_labels(labels)
        # These labels are applied after reading, when a junk image's patches could be gone.
        sampled = JUNK not in (labels or ())
        wanted = replace(request, outputs=request.outputs | head, sampled=sampled)
        embeddings = fitting.read(encoder, wanted, labels)
        withheld = held.read(encoder, replace(request, views=False)) if held else None
        if settings.uses_model_head and settings.classes is None and encoder and fitting.sources():
            detector.settings = replace(settings, classes=configured_classes(encoder, embeddings))
        _fit(detector, spec, embeddings, withheld, trained_on)
        summary = detector.model.summary
        summary.left_out |= fitting.left_out()
        if encoder and not fitting.stored():
            summary.precision = encoder.runtime.resolved_precision()
        return cls(encoder, detector)

    @classmethod
    def fit_features(
        cls,
        features: Features,
        labels: Labels | None = None,
        *,
        scorer: ScorerChoice = "auto",
        alpha: float = 0.05,
        calibration: Features | None = None,
        trained_on: bool | None = None,
        **options: Unpack[DetectorOptions],
    ) -> "Probe":
        """Like `fit`, on an [N, D] array or on `Embeddings`.

        Examples:
            >>> Probe.fit_features(features, labels).score_features(features[:2]).label
            ['c0', 'c0']
        """
        embeddings = as_embeddings(features, labels)
        spec = BackboneSpec.from_json(embeddings.backbone) if embeddings.backbone else None
        if calibration is not None:
            check_same_backbone(
                spec, as_embeddings(calibration).backbone, "The calibration features"
            )
        detector = Detector(scorer, alpha, **options)
        _fit(detector, spec, embeddings, calibration, trained_on)
        return cls(Encoder(spec, Runtime()) if spec else None, detector)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        alpha: float | None = None,
        coverage: float | None = None,
        max_error: float | None = None,
        scorers: Iterable[type[Scorer]] = (),
        **options: Unpack[LoadOptions],
    ) -> "Probe":
        """Open a saved probe. Its backbone loads at `warm_up`, or when the first image needs it.

        Args:
            path: The probe's folder.
            alpha: Flag at this alpha, not the saved one.
            coverage: How often `prediction_set` holds the true class.
            max_error: The error rate to hold among the images that do not `abstain`.
            scorers: Classes of your own that the probe holds, unless they are registered.
            **options: `backbone` and `checkpoint` say where the same weights are now; others are
                refused.

        Returns:
            The probe.
        """
        settings = LoadSettings(**options)
        detector, saved, revision = storage.read(path, scorers)
        detector.decide(alpha=alpha, coverage=coverage, max_error=max_error)
        detector.to(settings.torch_device())
        backbone, checkpoint = settings.backbone, settings.checkpoint
        if saved is None:
            named = backbone is not None or checkpoint is not None
            require(not named, "This probe was fitted on features, so it takes no backbone.")
            return cls(None, detector, revision)
        spec, given = saved.spec, None
        if checkpoint is not None:
            spec = replace(spec, checkpoint=str(expanded(checkpoint).absolute()))
        if isinstance(backbone, nn.Module):
            given = loader.from_stored_module(backbone, spec)
        elif backbone is not None:
            name = os.fspath(backbone)
            given = loader.from_name(name, spec.checkpoint, spec.image_size, spec.weights)
        runtime = settings.runtime.for_probe(saved.precision)
        encoder = Encoder(
            spec, runtime, settings.cache, backbone=given, bundle=saved.bundle, graph=saved.graph
        )
        encoder.head = saved.head
        return cls(encoder, detector, revision)

    def warm_up(self) -> Self:
        """Do the slow first steps now: build the fast graph, load the runtime, run one image.

        Call it once when a service starts. `score` uses a kept graph, but never builds one.

        Examples:
            >>> len(probe.warm_up().score("test/red"))
            10
        """
        if self.encoder is not None:
            self.encoder.warm_up()
        return self

    def save(self, path: PathLike, *, bundle: bool = False) -> None:
        """Write the folder `path`. With `bundle` it holds the backbone's weights too.

        A probe there that has images or classes that this one lacks is first copied to
        `PATH-earlier-N`, with a warning. The save is refused if it would replace trained weights,
        undo a save made since this probe was loaded, or forget images through `update`.
        """
        save_probe(self, path, bundle=bundle)

    def calibrate(
        self,
        data: Images,
        labels: Labels | None = None,
        *,
        root: PathLike | None = None,
        fps: float | None = None,
        strict: bool = False,
    ) -> Self:
        """Set the thresholds on known images that were not fitted on. Nothing is refitted.

        With labels, `confidence`, the prediction sets and `abstain` are calibrated too. The
        arguments are those of `fit`.

        Examples:
            >>> Probe.fit("train/", backbone=model).calibrate("test/").info()["calibration"]
            'separate'
        """
        self.detector.calibrate(self._read(data, labels, root, fps, strict, views=False))
        return self

    def update(
        self,
        data: Images,
        labels: Labels | None = None,
        *,
        root: PathLike | None = None,
        fps: float | None = None,
        strict: bool = False,
    ) -> Self:
        """Add images, classes or `_junk`, without the files that it was fitted on.

        A probe with patch scorers does need those files, but for junk: it embeds them again. The
        arguments are those of `fit`.

        Examples:
            >>> Probe.fit("train/", backbone=model).update("novel/").classes
            ['blue', 'green', 'noise', 'red']
        """
        new, model = self._read(data, labels, root, fps, strict, views=True), self.detector.model
        kept = model.fitted_images
        if PATCHES in model.widths:
            model.check_inputs(new.outputs)
            model.fitted_images = with_patches(model, new, self.encoder)
        try:
            self.detector.update(new)
        finally:
            model.fitted_images = kept  # A refused update leaves this model in place.
        return self

    def _read(
        self,
        data: Images,
        labels: Labels | None,
        root: PathLike | None,
        fps: float | None,
        strict: bool,
        *,
        views: bool,
    ) -> Embeddings:
        reader = Reader(
            data, labelled=labels is None, root=root, fps=fps, strict=strict
        ).require_images()
        request, model = fitting_request(self.detector), self.detector.model
        kept = {*model.fitted_images.sample.extras, *model.widths}
        return reader.read(
            self.encoder, Request(frozenset(kept), views and request.views, request.seed), labels
        )

    @property
    def classes(self) -> list[str]:
        """The class names; empty without labels."""
        return list(self.detector.classes)

    @property
    def scorers(self) -> list[str]:
        """The scorers' names."""
        return list(self.detector.scorers)

    @property
    def alpha(self) -> float:
        """The share of known images that it flags."""
        return self.detector.alpha

    def info(self) -> dict[str, Any]:
        """A description in plain values, as `tau-probe info --json` prints it."""
        return describe(self.encoder, self.detector)

    def embed(
        self, images: Images, *, root: PathLike | None = None, fps: float | None = None
    ) -> Embeddings:
        """What `score_features` needs for these images. An unreadable one is an error.

        Examples:
            >>> len(probe.score_features(probe.embed("test/")))
            30
        """
        reader = Reader(images, labelled=False, root=root, fps=fps, strict=True, warm_up=False)
        return reader.read(self.encoder, scoring_request(self.detector))

    def score(
        self,
        images: Images,
        *,
        strict: bool = False,
        root: PathLike | None = None,
        fps: float | None = None,
    ) -> Scores:
        """Say how unfamiliar images are.

        Args:
            images: Paths, folders, tables, bytes, PIL images, uint8 arrays or tensors; one or many.
            strict: Fail at the first unreadable image, instead of giving its `error`.
            root: What paths in tables are relative to, if not their own folder.
            fps: Frames to take from each second of a video; 2 by default.

        Returns:
            One entry for each image.
        """
        reader = Reader(images, labelled=False, root=root, fps=fps, strict=strict, warm_up=False)
        parts = [scores for _, scores in scored_chunks(self, reader)]
        found = Scores.concatenate(parts or [self.detector.score(Embeddings.concatenate([]))])
        if self.encoder and not reader.stored():
            found.thumbnails = partial(thumbnails, reader, self.encoder.spec.preprocessing)
        warn_of(self.detector.calibration.flag_diagnostics())
        return found

    def score_features(self, features: Features) -> Scores:
        """Score an [N, D] array or `Embeddings`. The backbone is never loaded."""
        embeddings = as_embeddings(features)
        spec = self.encoder.spec if self.encoder else None
        check_same_backbone(spec, embeddings.backbone, "The features")
        warn_of(self.detector.calibration.flag_diagnostics())
        return self.detector.score(embeddings)

    def attach(self, model: nn.Module) -> Attached:
        """Share a forward pass with `model`, which must hold the backbone's weights.

        Examples:
            >>> attached = probe.attach(model)
            >>> logits, result = attached(attached.preprocess("test/"))
            >>> len(logits), len(result)
            (30, 30)
        """
        if self.encoder is None or self.encoder.spec.graph:
            raise TauProbeError("Only a probe fitted on images, and not in int8, can attach.")
        require(
            PATCHES not in self.detector.model.widths, "A probe with patch scorers cannot attach."
        )
        return Attached(self.encoder, self.detector, model)

    def monitor(self, false_alarm: float = 0.01, window: int | None = None) -> DriftMonitor:
        """A drift monitor for this probe's p-values. Give each thread or stream its own."""
        return DriftMonitor(round(self.detector.calibration.effective_units), false_alarm, window)

    def __repr__(self) -> str:
        backbone = self.encoder.spec.title if self.encoder else "features"
        return f"Probe({backbone}, scorers={self.scorers}, classes={len(self.classes)})"


def save_probe(
    probe: Probe, path: PathLike, *, bundle: bool = False, training: str | None = None
) -> None:
    """`Probe.save`. A run passes its key as `training`, and may replace what that key trained."""
    encoder, loaded, saved = probe.encoder, probe.revision, None
    save_weights: Callable[[Path], object] | None = None
    if encoder is None:
        require(not bundle, "This probe was fitted on features: there is no backbone to bundle.")
    else:
        stored = encoder.bundle if encoder.bundle and encoder.bundle.exists() else None
        if stored is not None:
            save_weights = partial(shutil.copytree, stored)
        elif bundle or encoder.bundle or encoder.spec.trained:
            save_weights = encoder.backbone().network.save
        saved = storage.SavedBackbone(encoder.spec, stored, encoder.graph, encoder.head)
    written = storage.write(
        path, probe.detector, saved, save_weights, loaded=loaded, training=training
    )
    if encoder and encoder.bundle and not encoder.bundle.exists():
        encoder.bundle = written.bundle
    if loaded and loaded.folder == written.revision.folder:
        probe.revision = written.revision
    if written.notice:
        warn(written.notice)


def _fit(
    detector: Detector,
    spec: BackboneSpec | None,
    images: Embeddings,
    calibration: Features | None,
    trained_on: bool | None,
) -> None:
    """With no word on `trained_on`, the backbone is judged."""
    if trained_on is not None:
        detector.fit(images, calibration=calibration, trained_on=trained_on)
        return
    trained_on = may_have_trained_on(spec, detector.settings, images)
    detector.fit(images, calibration=calibration, trained_on=trained_on)
    warn_of(training_diagnostics(spec, detector))


def _split(options: Mapping[str, Any]) -> tuple[dict[str, Any], EncoderSettings]:
    """`FitOptions`, as the detector's options and the encoder's settings."""
    for_detector = {k: v for k, v in options.items() if k in DetectorOptions.__annotations__}
    for_encoder = {k: v for k, v in options.items() if k not in for_detector}
    return for_detector, EncoderSettings(**for_encoder)


def _from_names(
    names: Sequence[str],
    negatives: Sequence[str] | None,
    asked: Detector,
    calibration: Reader | None,
    settings: EncoderSettings,
) -> tuple[Encoder | None, Detector]:
    encoder = choose_encoder(calibration, settings)
    detector = detector_for_names(
        names, negatives, encoder, alpha=asked.alpha, per_class=asked.settings.per_class
    ).to(asked.device)
    if calibration is None:
        warn_of(detector.calibration.flag_diagnostics())
    else:
        detector.calibrate(calibration.read(encoder, Request()))
    return encoder, detector


def fitting_request(detector: Detector, *, pooled_only: bool = False) -> Request:
    """What the backbone must give for this detector to be fitted."""
    scorers = detector.scorers.values()
    outputs = set() if pooled_only else {name for scorer in scorers for name in scorer.wants}
    if detector.settings.uses_model_head:
        outputs.add("logits")
    views = any(scorer.wants_views for scorer in scorers)
    return Request(frozenset(outputs), views, detector.settings.seed)


def scoring_request(detector: Detector) -> Request:
    return Request(frozenset(detector.model.widths))


def scored_chunks(probe: Probe, reader: Reader) -> Iterator[tuple[Chunk, Scores]]:
    for chunk in reader.chunks(probe.encoder, scoring_request(probe.detector)):
        scores = with_failures(probe.detector.score(chunk.embeddings), chunk.paths, chunk.errors)
        reader.unreadable.check(scores.path, scores.error)
        yield chunk, scores
