"""The public Probe."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tau_probe.backbones import loading
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.backbones.runtime import Runtime
from tau_probe.backbones.spec import BackboneSpec
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError
from tau_probe.core.files import PathLike
from tau_probe.detect.drift import DriftMonitor
from tau_probe.detect.scorers import SCORERS, parse_names
from tau_probe.detect.scores import Scores, judge
from tau_probe.detect.state import State, check_alpha, check_inputs, fit_state
from tau_probe.encode.encoder import CacheChoice, Encoder
from tau_probe.encode.pipeline import Chunk, Request
from tau_probe.encode.reader import Reader, check_same_backbone

from . import storage
from .attached import Attached
from .choosing import BackboneChoice, BackboneLike
from .zero_shot import fit_names


class Probe:
    """Says how unfamiliar images are. Make one with `fit`, `fit_features` or `load`."""

    def __init__(self, state: State, encoder: Encoder | None) -> None:
        self._state = state
        self._encoder = encoder

    @classmethod
    def fit(
        cls,
        data: Any = None,
        labels: Iterable[Any] | None = None,
        *,
        backbone: BackboneLike | None = None,
        scorer: str | Sequence[str] = "auto",
        alpha: float = 0.05,
        calibration: Any = None,
        classes: Sequence[str] | None = None,
        pooled_only: bool = False,
        checkpoint: PathLike | None = None,
        image_size: int | None = None,
        layer: str | None = None,
        preprocessing: Preprocessing | None = None,
        root: PathLike | None = None,
        strict: bool = False,
        seed: int = 0,
        device: str = "auto",
        precision: str = "auto",
        batch_size: int | None = None,
        cache: CacheChoice = False,
    ) -> "Probe":
        """Fit on folders, tables, stored embeddings, or images with their `labels`."""
        names = parse_names(scorer)
        check_alpha(alpha)
        runtime = Runtime(device, precision, batch_size)
        choice = BackboneChoice(
            backbone, checkpoint, image_size, layer, preprocessing, runtime, cache
        )
        if classes is not None:
            if data is not None or names != ["auto"]:
                raise TauProbeError("Class names alone make the probe: pass no data or scorer.")
            return cls(*fit_names(classes, choice, alpha, calibration, root))
        if data is None:
            raise TauProbeError("Pass the images to fit on, or class names as `classes`.")
        fitting = Reader(data, labelled=labels is None, root=root, strict=strict)
        held = (
            None
            if calibration is None
            else Reader(calibration, labelled=True, root=root, strict=strict)
        )
        encoder = choice.encoder(fitting.require_images())
        request = request_for(names, seed, pooled_only=pooled_only)
        embeddings = fitting.read(encoder, request, labels)
        withheld = held.read(encoder, replace(request, views=False)) if held else None
        state = fit_state(embeddings, names, alpha, withheld, seed)
        state.details["left_out"] |= fitting.left_out()
        return cls(state, encoder)

    @classmethod
    def fit_features(
        cls,
        features: Any,
        labels: Iterable[Any] | None = None,
        *,
        scorer: str | Sequence[str] = "auto",
        alpha: float = 0.05,
        calibration: Any = None,
        seed: int = 0,
    ) -> "Probe":
        """Fit on an [N, D] array or on Embeddings."""
        embeddings = _as_embeddings(features)
        if labels is not None:
            embeddings = embeddings.labelled(labels)
        spec = BackboneSpec.from_json(embeddings.backbone) if embeddings.backbone else None
        withheld = None if calibration is None else _as_embeddings(calibration)
        if withheld is not None:
            check_same_backbone(spec, withheld.backbone, "The calibration features")
        state = fit_state(embeddings, parse_names(scorer), alpha, withheld, seed)
        return cls(state, Encoder(spec, Runtime()) if spec else None)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        backbone: BackboneLike | None = None,
        checkpoint: PathLike | None = None,
        alpha: float | None = None,
        device: str = "auto",
        precision: str = "auto",
        batch_size: int | None = None,
        cache: CacheChoice = False,
    ) -> "Probe":
        """Open a saved probe. Its backbone loads when the first image needs it.

        `backbone` and `checkpoint` say where the same weights are now; others are refused.
        """
        stored = storage.read(path)
        if alpha is not None:
            check_alpha(alpha)
            stored.state.alpha = alpha
        spec, given = stored.spec, None
        if spec is None:
            if backbone is not None or checkpoint is not None:
                raise TauProbeError("This probe was fitted on features, so it takes no backbone.")
            return cls(stored.state, None)
        if checkpoint is not None:
            spec = replace(spec, checkpoint=os.path.abspath(checkpoint))
        if isinstance(backbone, nn.Module):
            given = loading.from_module(backbone, None, spec.layer, spec.preprocessing)
        elif backbone is not None:
            given = loading.from_name(os.fspath(backbone), spec.checkpoint, spec.image_size)
        runtime = Runtime(device, precision, batch_size)
        encoder = Encoder(
            spec, runtime, cache, backbone=given, bundle=stored.bundle, graph=stored.graph
        )
        return cls(stored.state, encoder)

    def save(self, path: PathLike, *, bundle: bool = False) -> None:
        """Write the probe folder. With `bundle` it holds the backbone's weights too."""
        encoder, save_backbone = self._encoder, None
        if encoder is None and bundle:
            raise TauProbeError(
                "This probe was fitted on features: there is no backbone to bundle."
            )
        if encoder is not None and encoder.bundle is not None and encoder.bundle.exists():
            save_backbone = storage.copy_of(encoder.bundle)
        elif encoder is not None and (bundle or encoder.bundle or encoder.spec.trained):
            save_backbone = encoder.backbone().network.save
        stored = storage.Stored(
            self._state, encoder.spec if encoder else None, graph=encoder.graph if encoder else None
        )
        written = storage.write(path, stored, save_backbone)
        if encoder is not None and encoder.bundle is not None and not encoder.bundle.exists():
            encoder.bundle = written  # Saved over its own folder, which renames the weights.

    @property
    def classes(self) -> list[str]:
        return list(self._state.classes)

    @property
    def scorers(self) -> list[str]:
        return list(self._state.head.scorers)

    @property
    def alpha(self) -> float:
        return self._state.alpha

    def info(self) -> dict[str, Any]:
        """A description in plain values, as `tau-probe info --json` prints it."""
        state, encoder = self._state, self._encoder
        return {
            "format_version": storage.VERSION,
            "backbone": encoder and encoder.spec.title,
            "weights": encoder and encoder.spec.weights,
            "image_size": encoder and list(encoder.spec.preprocessing.size),
            "bundled": bool(encoder and encoder.bundle),
            "int8": bool(encoder and encoder.spec.graph),
            "inputs": dict(state.widths),
            "scorers": self.scorers,
            "classes": self.classes,
            "alpha": state.alpha,
            "threshold": state.head.threshold(state.alpha),
            "calibration": state.calibrated,
            "calibration_images": state.head.calibration_size,
        } | {key: state.details[key] for key in _DETAILS if key in state.details}

    def embed(self, images: Any, *, root: PathLike | None = None) -> Embeddings:
        """What `score_features` needs for these images. An unreadable one is an error."""
        reader = Reader(images, labelled=False, root=root, strict=True)
        return reader.read(self._encoder, self._request())

    def score(self, images: Any, *, strict: bool = False, root: PathLike | None = None) -> Scores:
        """Score paths, folders, tables, bytes, PIL images, uint8 arrays or tensors; one or many."""
        reader = Reader(images, labelled=False, root=root, strict=strict)
        parts = [scores for _, scores in self._stream(reader)]
        return Scores.concatenate(parts) if parts else self._judge(_NO_IMAGES)

    def score_features(self, features: Any) -> Scores:
        """Score an [N, D] array or Embeddings. The backbone is never loaded."""
        embeddings = _as_embeddings(features)
        check_same_backbone(
            self._encoder.spec if self._encoder else None, embeddings.backbone, "The features"
        )
        return self._judge(Chunk.of(embeddings))

    def attach(self, model: nn.Module) -> Attached:
        """Share a forward pass with `model`, which must hold the backbone's weights."""
        return Attached(self._state, self._encoder, model)

    def monitor(self, false_alarm: float = 0.01) -> DriftMonitor:
        """A drift monitor for this probe's p-values. Give each thread or stream its own."""
        return DriftMonitor(self._state.head.calibration_size, false_alarm)

    def _request(self) -> Request:
        return Request(frozenset(self._state.head.inputs))

    def _stream(self, reader: Reader) -> Iterator[tuple[Chunk, Scores]]:
        for chunk in reader.chunks(self._encoder, self._request()):
            scores = self._judge(chunk)
            reader.check_errors(scores.path, scores.error)
            yield chunk, scores

    def _judge(self, chunk: Chunk) -> Scores:
        state, outputs = self._state, chunk.embeddings.outputs
        if len(chunk.embeddings):
            check_inputs(state, chunk.embeddings)
        else:
            outputs = {name: torch.empty(0, width) for name, width in state.widths.items()}
        return judge(state, outputs, chunk.paths, chunk.errors)

    def __repr__(self) -> str:
        backbone = self._encoder.spec.title if self._encoder else "features"
        return f"Probe({backbone}, scorers={self.scorers}, classes={len(self.classes)})"


_DETAILS = ("images", "class_counts", "left_out", "direction", "seed", "training")
_NO_IMAGES = Chunk([], [], Embeddings(torch.empty(0, 0)))


def request_for(names: list[str], seed: int, *, pooled_only: bool = False) -> Request:
    """What the backbone must give for these scorers to be fitted."""
    needs = [SCORERS[name].needs for name in names]
    outputs = frozenset() if pooled_only else frozenset(o for need in needs for o in need.outputs)
    return Request(outputs, any(need.views for need in needs), seed)


def _as_embeddings(features: Any) -> Embeddings:
    if isinstance(features, Embeddings):
        return features
    if isinstance(features, str | os.PathLike):
        raise TauProbeError("Pass an array or Embeddings here; fit and score take files.")
    return Embeddings(features[None] if getattr(features, "ndim", 0) == 1 else features)
