"""From a recipe and images to a trained encoder, and from that to a probe."""

import copy
import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tau_probe.backbones.adapters.trained import (
    EncoderConfig,
    EncoderNetwork,
    scratch_preprocessing,
)
from tau_probe.backbones.backbone import Backbone
from tau_probe.backbones.feature_head import FeatureHead
from tau_probe.core import metrics
from tau_probe.core.arguments import argument
from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import TauProbeError, require, warn
from tau_probe.core.registry import split_names
from tau_probe.core.seeds import seeded
from tau_probe.data.items import Item
from tau_probe.data.sources import Source
from tau_probe.detect.detector import Detector
from tau_probe.detect.diagnostics import warn_of
from tau_probe.detect.leaks import UnusableImagesError
from tau_probe.encode.bf16_check import in_safe_precision
from tau_probe.encode.encoder import CacheChoice, Encoder
from tau_probe.encode.reader import warm_up_for
from tau_probe.encode.sample import ImageSample
from tau_probe.encode.views import SCRAMBLED, training_names
from tau_probe.probe.encoder_choice import choose_encoder
from tau_probe.probe.encoder_options import EncoderSettings
from tau_probe.probe.probe import Probe
from tau_probe.runtime.settings import Runtime
from .checkpoint import Checkpoint, History
from .feature_set import FeatureSet, FrozenBackbone
from .image_set import AnySet, ImageSet, with_clips_as_groups
from .loop import run_epochs
from .objectives import objective_named
from .objectives.base import Objective
from .recipe import Recipe

# Ratios of temperatures so near 1 that they can no longer rank images.
_COLLAPSED_SPREAD = 1.01
_AT_THE_FLOOR = 1.05
# These change no weight, so a checkpoint resumes whatever they are.
_QUERY_SETTINGS = ("about", "scorer", "rounds", "budget", "subset", "shift_images", "compile")
# Keys were stored before there were heads, so these enter one only where they are in use.
_HEAD_SETTINGS = ("frozen", "head_width", "views", "min_steps")
_IMAGES_FOR_DIRECTION = 100  # Each is embedded once more; a round number, not tuned.
_CHECKPOINT_VERSION = 2  # An earlier one's weights, or optimiser, are not this one's.


def warn_of_collapse(quantiles: list[float], floor: float) -> None:
    """`quantiles` are the temperatures at 5%, 50% and 95%."""
    low, median, high = quantiles
    if median < _AT_THE_FLOOR * floor:
        cause = (
            "half lie within 5% of min_temperature. To hold them off it, set anchor=20 and "
            "min_temperature=0.05"
        )
    elif high < _COLLAPSED_SPREAD * low:
        cause = "90% lie within 1% of each other"
    else:
        return
    warn(
        f"The temperatures have collapsed to about {median:.3g}: {cause}. The score may rank "
        "images wrongly, so check it with `eval`."
    )


def _in_units(images: AnySet) -> AnySet:
    """Each with a group, found before training, which draws unrelated images together."""
    about = with_clips_as_groups(images)
    groups = [row.group or f"image {row.hash}" for row in about]
    return replace(images, about=about.replace(group=groups))


def _check_direction(detector: Detector, encoder: Encoder, images: FeatureSet, seed: int) -> None:
    """On frozen features, the loss does not settle which way a temperature points."""
    sample = images[np.random.default_rng(seed).permutation(len(images))[:_IMAGES_FOR_DIRECTION]]
    plain, scrambled = (
        detector.score(each.embed(encoder)).scores["tau"]
        for each in (sample, sample.seen_as(SCRAMBLED))
    )
    summary = detector.model.summary
    summary.direction["tau"] = metrics.auroc(plain, scrambled)
    warn_of(summary.diagnostics())


class Trainer:
    """Trains a whole network on pixels or, if the recipe is `frozen`, a head on features.

    Several trainers of heads may share one `frozen` backbone, and so what it has embedded.
    """

    def __init__(
        self,
        recipe: Recipe,
        runtime: Runtime,
        kind: type[Objective] | None = None,
        *,
        cache: CacheChoice = False,
        frozen: FrozenBackbone | None = None,
    ) -> None:
        require(runtime.precision != "int8", "Training runs in fp32 or bf16, not int8.")
        self.recipe, self.runtime = recipe, runtime
        self.kind = kind or objective_named(recipe.objective)
        self.scorers = split_names(recipe.scorer or self.kind.scorer)
        if "tau-linear" in Detector(self.scorers).scorers:
            raise TauProbeError("Fit tau-linear afterwards, with this probe as the backbone.")
        require(
            not (self.kind.learns_temperature and recipe.anchor)
            or recipe.min_temperature < recipe.temperature,
            "`anchor` holds the temperatures around `temperature`, so set min_temperature lower.",
        )
        self._loss_head = recipe.strategy == "learning-loss"
        if self._loss_head and recipe.objective != "cross-entropy":
            raise TauProbeError("learning-loss predicts a classifier's loss: use cross-entropy.")
        if recipe.backbone and not recipe.frozen and (self._loss_head or recipe.dropout):
            raise TauProbeError(
                "Dropout, bald and learning-loss need a frozen backbone or the built-in ResNet-18."
            )
        require(
            not recipe.frozen or recipe.views or self.kind.supervised,
            f"{recipe.objective} learns from augmented views alone, so set views to 1 or more.",
        )
        self._pretrained, self.frozen = None, None
        self.preprocessing = scratch_preprocessing(recipe.image_size or 32).framed("squash")
        if recipe.frozen:
            running = {"device": runtime.device, "precision": runtime.precision, "cache": cache}
            self.frozen = frozen or FrozenBackbone(self._named_encoder(**running))
            self.preprocessing = self.frozen.encoder.spec.preprocessing
        elif recipe.backbone:
            encoder = self._named_encoder()
            self._pretrained, self.preprocessing = encoder.backbone(), encoder.spec.preprocessing

    def _named_encoder(self, **running: Any) -> Encoder:
        """The recipe's backbone. If that is a probe with a head, the new training replaces it."""
        name, size = self.recipe.backbone or None, self.recipe.image_size or None
        encoder = choose_encoder(None, EncoderSettings(name, image_size=size, **running))
        assert encoder is not None
        return encoder.with_head(None)

    def adapt_to(self, source: Source) -> None:
        """Before any image is loaded: learn one window for deep ones, and check that bf16 suits."""
        sample = ImageSample([source])
        if self.preprocessing.window is None:
            window = sample.window(self.preprocessing.bands)
            self.preprocessing = replace(self.preprocessing, window=window)
        if self.frozen is not None:
            encoder = self.frozen.encoder.seeing(self.preprocessing)
            if (encoder.runtime.precision, encoder.runtime.resolved_precision()) == (
                "auto",
                "bf16",
            ):
                warm_up_for(encoder, source.count())  # The check must see the runtime in use.
                encoder = in_safe_precision(encoder, sample.items(), frozenset(self.frozen.inputs))
            self.frozen = FrozenBackbone(encoder)

    def load(self, items: Sequence[Item], *, strict: bool = False) -> AnySet:
        """The images in the form that this trainer's network takes."""
        if self.frozen is not None:
            return self.frozen.load(items, strict=strict)
        return ImageSet.load(items, self.preprocessing, strict=strict)

    def key(self, images: AnySet, seed: int) -> str:
        """A hash of the settings and images that decide the weights."""
        rows = images.about[[row for row, label in enumerate(images.about.labels) if label != JUNK]]
        settings = {k: v for k, v in self.recipe.to_json().items() if k not in _QUERY_SETTINGS}
        if self.frozen is not None:
            settings["frozen"] = self.frozen.encoder.spec.fingerprint
        elif not self.recipe.min_steps:
            settings = {k: v for k, v in settings.items() if k not in _HEAD_SETTINGS}
        described = [_CHECKPOINT_VERSION, settings, seed, rows.hashes, rows.labels]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()

    def train(
        self,
        images: AnySet,
        seed: int,
        checkpoint: Path | None = None,
        start: EncoderNetwork | None = None,
        title: str = "Training",
    ) -> tuple[EncoderNetwork, History]:
        """Train a new encoder, or a copy of `start`."""
        key = self.key(images, seed)
        # An image with no label still counts as known, once the probe is fitted.
        untrained = (JUNK, None) if self.kind.supervised else (JUNK,)
        images = images[
            [r for r, label in enumerate(images.about.labels) if label not in untrained]
        ]
        labels = images.about.labels
        classes = sorted(set(filter(None, labels)))
        if self.kind.supervised and len(classes) < 2:
            raise TauProbeError(
                f"{self.recipe.objective} needs labels of two or more classes. Without labels, "
                f"use {argument('objective', 'tau-simclr')}."
            )
        numbers = {name: number for number, name in enumerate(classes)}
        targets = torch.tensor([numbers.get(label or "", 0) for label in labels])
        inputs = images.with_views(self._views()) if isinstance(images, FeatureSet) else images
        with seeded(torch.device("cpu"), seed):
            network = copy.deepcopy(start) if start else self.new_network()
            if isinstance(images, FeatureSet) and isinstance(network, FeatureHead) and not start:
                network.standardise_on(images.vectors)
            objective = self.kind(network.requires_grad_(True), self.recipe, classes)
        resumable = Checkpoint(checkpoint, key) if checkpoint else None
        history = run_epochs(
            objective, inputs, targets, self.preprocessing, self.runtime, seed, resumable, title
        )
        if "temperature" in history[-1]:
            warn_of_collapse(history[-1]["temperature"], self.recipe.min_temperature)
        return network, history

    def _views(self) -> list[str]:
        """The supervised objectives take the same views, so that they share one cache."""
        recipe = self.recipe
        kind = recipe.augment or ("crop" if self.kind.supervised else self.kind.augment)
        return training_names(kind, recipe.flip, recipe.views)

    def encoder_for(self, network: EncoderNetwork) -> Encoder:
        network.zero_grad()
        if self.frozen is not None:
            assert isinstance(network, FeatureHead)
            head = network.cpu().eval().requires_grad_(False)
            return self.frozen.encoder.with_head(head, self.recipe.objective)
        # Training left the weights channels-last, which cannot be saved.
        for weight in network.parameters():
            weight.data = weight.data.contiguous()
        size = self._pretrained.spec.image_size if self._pretrained else None
        name = f"{self.recipe.backbone or 'resnet18'}+{self.recipe.objective}"
        backbone = Backbone(network, name, self.preprocessing, image_size=size)
        spec = replace(backbone.spec, trained=True, classes=network.class_names())
        return Encoder(spec, self.runtime, backbone=backbone)

    def fit_probe(
        self,
        network: EncoderNetwork,
        trained_on: AnySet,
        calibration: AnySet | None,
        alpha: float,
        seed: int,
        epochs: int | None = None,
    ) -> Probe:
        encoder = self.encoder_for(network)
        withheld = _in_units(calibration).embed(encoder) if calibration else None
        classes = network.class_names()
        detector = Detector(
            self.scorers,
            alpha,
            seed=seed,
            classifier="model" if classes else "linear",
            classes=classes,
        ).to(self.runtime.torch_device())
        known = trained_on.embed(encoder)
        try:
            detector.fit(known, calibration=withheld, trained_on=True)
        except UnusableImagesError as error:  # No reason to lose the training.
            warn(f"{error} Until `tau-probe calibrate` has them, the probe has no threshold.")
        detector.model.summary.training = {
            "objective": self.recipe.objective,
            "epochs": epochs or self.recipe.epochs,
        }
        if isinstance(trained_on, FeatureSet):
            detector.model.summary.precision = encoder.runtime.resolved_precision()
            if self.kind.learns_temperature and "tau" in detector.scorers:
                _check_direction(detector, encoder, trained_on, seed)
        return Probe(encoder, detector)

    def new_network(self) -> EncoderNetwork:
        recipe, pretrained = self.recipe, self._pretrained
        features = pretrained.spec.widths["features"] if pretrained else 8 * recipe.width
        config = EncoderConfig(
            features=recipe.head_width if self.frozen else features,
            trunk=pretrained.spec.library if pretrained else None,
            image_size=self.preprocessing.size[0],
            dropout=recipe.dropout,
            projection=recipe.projection if self.kind.projects else 0,
            head_batchnorm=recipe.head_batchnorm,
            temperature_head=self.kind.learns_temperature,
            min_temperature=recipe.min_temperature,
            loss_head=self._loss_head,
            # A bias could move every image's temperature the same way.
            projection_bias=not self.kind.learns_temperature,
        )
        if self.frozen is not None:
            return FeatureHead(config, self.frozen.inputs)
        return EncoderNetwork(config, copy.deepcopy(pretrained.network) if pretrained else None)
