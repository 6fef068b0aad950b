"""From what a user typed or passed as the backbone to an Encoder."""

import os
from dataclasses import dataclass, field

from torch import nn

from tau_probe.backbones import loading
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.backbones.runtime import Runtime
from tau_probe.backbones.spec import BackboneSpec
from tau_probe.core.catalogue import aliases
from tau_probe.core.errors import TauProbeError
from tau_probe.core.files import PathLike
from tau_probe.encode.encoder import CacheChoice, Encoder
from tau_probe.encode.quantised import quantised_encoder
from tau_probe.encode.reader import Reader

from . import storage

BackboneLike = PathLike | nn.Module


@dataclass(frozen=True)
class BackboneChoice:
    backbone: BackboneLike | None = None
    checkpoint: PathLike | None = None
    image_size: int | None = None
    layer: str | None = None
    preprocessing: Preprocessing | None = None
    runtime: Runtime = field(default_factory=Runtime)
    cache: CacheChoice = False

    def encoder(self, reader: Reader | None) -> Encoder | None:
        """Stored embeddings bring their own backbone, or none, unless one is named."""
        stored = reader.stored() if reader else []
        if stored and self.backbone is None and self.checkpoint is None and self.image_size is None:
            described = next(filter(None, (part.backbone for part in stored)), None)
            if described is None:
                return None
            return Encoder(BackboneSpec.from_json(described), self.runtime, self.cache)
        if (folder := self.probe_folder()) is not None:
            return self._of_probe(folder)
        backbone = self.load()
        if self.runtime.precision == "int8":
            return quantised_encoder(
                backbone, reader.items() if reader else [], self.runtime, self.cache
            )
        return Encoder(backbone.spec, self.runtime, self.cache, backbone=backbone)

    def probe_folder(self) -> str | None:
        if self.backbone is None or isinstance(self.backbone, nn.Module):
            return None
        name = os.fspath(self.backbone)
        return name if storage.is_probe(name) and name not in aliases() else None

    def load(self) -> loading.Backbone:
        if isinstance(self.backbone, nn.Module):
            if self.checkpoint is not None:
                raise TauProbeError("Load the checkpoint into the module yourself, then pass it.")
            return loading.from_module(
                self.backbone, self.image_size, self.layer, self.preprocessing
            )
        if self.layer is not None or self.preprocessing is not None:
            raise TauProbeError(
                "`layer` and `preprocessing` apply to a module, not a named backbone."
            )
        if self.backbone is None and self.checkpoint is not None:
            raise TauProbeError("Name the checkpoint's architecture with --backbone.")
        name = loading.DEFAULT_BACKBONE if self.backbone is None else os.fspath(self.backbone)
        return loading.from_name(name, self.checkpoint, self.image_size)

    def _of_probe(self, folder: str) -> Encoder:
        stored = storage.read(folder)
        if stored.spec is None:
            raise TauProbeError(
                f"The probe at {folder} was fitted on features: it has no backbone."
            )
        if self.checkpoint is not None or self.image_size is not None:
            raise TauProbeError("A probe as the backbone keeps its own weights and image size.")
        return Encoder(
            stored.spec, self.runtime, self.cache, bundle=stored.bundle, graph=stored.graph
        )
