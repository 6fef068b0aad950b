"""A backbone that is identified at once, and loaded only when an image needs it."""

import os
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from tau_probe.backbones import loader
from tau_probe.backbones.backbone import Backbone
from tau_probe.backbones.spec import BackboneSpec
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError
from tau_probe.core.files import PathLike, cache_folder
from tau_probe.data.input_types import Images
from tau_probe.runtime.int8 import Int8Runner
from tau_probe.runtime.runner import Runner
from tau_probe.runtime.settings import Runtime, TorchRunner
from .graphs import IMAGES_THAT_REPAY, FastestRunner, engine_names
from .pipeline import Request
from .reader import Reader

CacheChoice = bool | PathLike


class Encoder:
    """Images to `Embeddings`: a backbone with its preprocessing, precision and cache.

    Take one from `probe.encoder`. Its backbone loads when the first image needs it.

    Examples:
        >>> embeddings = probe.encoder.embed("test/")
        >>> len(probe.detector.score(embeddings))
        30
    """

    def __init__(
        self,
        spec: BackboneSpec,
        runtime: Runtime,
        cache: CacheChoice = False,
        *,
        backbone: Backbone | None = None,
        bundle: Path | None = None,
        graph: bytes | None = None,
    ) -> None:
        if spec.graph and runtime.precision not in ("auto", "int8"):
            raise TauProbeError(
                "This probe was fitted on int8 features and cannot run in another precision."
            )
        if not spec.graph and runtime.precision == "int8":
            raise TauProbeError("int8 moves the features, so fit with --precision int8 as well.")
        self.spec = spec
        self.runtime = (
            Runtime(runtime.device, "int8", runtime.batch_size) if spec.graph else runtime
        )
        self.cache_folder = (
            cache_folder() if cache is True else Path(os.fspath(cache)) if cache else None
        )
        self.bundle, self.graph = bundle, graph  # a probe's stored weights, and its int8 model
        self._backbone = backbone and self.verified(backbone)
        self._runner: Runner | None = None
        self._expected = 0
        self._lock = threading.RLock()

    def embed(self, images: Images, *, root: PathLike | None = None) -> Embeddings:
        """The features [N, D] and the backbone's other outputs. An unreadable image is an error."""
        reader = Reader(images, labelled=False, root=root, strict=True)
        return reader.read(self, Request(frozenset(self.spec.widths)))

    def verified(self, backbone: Backbone) -> Backbone:
        stored, found = self.spec, backbone.spec
        difference = stored.in_floats().differs_from(found)
        resized = any(found.widths.get(name) != width for name, width in stored.widths.items())
        recomputed = found.name and "other outputs" in (difference or "")
        if recomputed or (resized and not difference):
            raise TauProbeError(
                f"This backbone gives other outputs, from the same weights, than {stored.title} "
                "did when the probe was fitted. An update of tau-probe or of the model's library "
                "may have corrected them. Fit again."
            )
        if difference:
            raise TauProbeError(
                f"This backbone has {difference} than the one that the probe was fitted on "
                f"({self.spec.title}). Use that one, or fit again."
            )
        backbone.spec = replace(found, preprocessing=stored.preprocessing)
        return backbone

    def backbone(self) -> Backbone:
        with self._lock:
            if self._backbone is None:
                self._backbone = self.verified(loader.from_spec(self.spec, self.bundle))
            return self._backbone

    def running(self, runtime: Runtime) -> "Encoder":
        cache, backbone = self.cache_folder or False, self._backbone
        return Encoder(
            self.spec, runtime, cache, backbone=backbone, bundle=self.bundle, graph=self.graph
        )

    def expect(self, images: int | None) -> None:
        """Say how many images are about to come. Many repay building a faster runtime."""
        self._expected = images or 0

    def runner(self) -> Runner:
        with self._lock:
            if self._runner is None:
                self._runner = self._new_runner()
            if isinstance(self._runner, FastestRunner):
                self._runner.may_build = self._expected >= IMAGES_THAT_REPAY
            return self._runner

    def _new_runner(self) -> Runner:
        if not self.spec.graph:
            if not engine_names(self.spec, self.runtime):
                return TorchRunner(self.backbone(), self.runtime)
            folder = self.cache_folder or cache_folder()
            return FastestRunner(self.spec, self.runtime, self.backbone, folder)
        if self.graph is None:
            raise TauProbeError(
                "These features came from an int8 graph that was not stored with them. To score "
                "images, fit with --backbone and the int8 probe that embedded them."
            )
        return Int8Runner(self.graph, self.spec.preprocessing)

    def __getstate__(self) -> dict[str, Any]:
        # A worker can fetch a named backbone itself, but may not see this machine's files.
        local = self.bundle or self.spec.checkpoint or self.spec.name.startswith("local-dir:")
        carried = self.backbone() if (local or not self.spec.name) and not self.graph else None
        return {**vars(self), "_lock": None, "_runner": None, "_backbone": carried}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())
