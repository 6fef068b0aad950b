"""A backbone that is identified at once, and loaded only when an image needs it."""

import os
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from tau_probe.backbones import loader
from tau_probe.backbones.backbone import Backbone, test_pattern
from tau_probe.backbones.feature_head import FeatureHead, HeadedBackbone
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.backbones.spec import OTHER_OUTPUTS, BackboneSpec
from tau_probe.core.arguments import argument
from tau_probe.core.embeddings import Embeddings, Outputs
from tau_probe.core.errors import TauProbeError, warn
from tau_probe.core.files import PathLike, cache_folder
from tau_probe.data.input_types import Images
from tau_probe.runtime.engines import ONNX_RUNTIME, Engine, engine_for
from tau_probe.runtime.head_runner import HeadRunner
from tau_probe.runtime.int8 import Int8Runner
from tau_probe.runtime.kept_graph import KeptGraph, KeptGraphRunner, Status, can_have_graph
from tau_probe.runtime.runner import Runner
from tau_probe.runtime.settings import Runtime
from tau_probe.runtime.torch_runner import TorchRunner
from .cache import evict, mark_used
from .pipeline import Request
from .reader import Reader

CacheChoice = bool | PathLike


class Encoder:
    """Images to `Embeddings`: a backbone with its preprocessing, precision and cache.

    Take one from `probe.encoder`. Its backbone loads when the first image needs it, or at
    `warm_up`.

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
        head: FeatureHead | None = None,
    ) -> None:
        if isinstance(backbone, HeadedBackbone):
            backbone, head = backbone.parts
        if spec.graph and runtime.precision not in ("auto", "int8"):
            raise TauProbeError(
                "This probe was fitted on int8 features and cannot run in another precision."
            )
        if not spec.graph and runtime.precision == "int8":
            raise TauProbeError(
                f"int8 changes the features, so fit with {argument('precision', 'int8')} as well."
            )
        self.spec = spec
        self.runtime = replace(runtime, precision="int8") if spec.graph else runtime
        self.cache_folder = _cache_folder_for(cache)  # None if features are not cached
        self.bundle = bundle  # the weights that a probe stores
        self.graph = graph  # the int8 graph that a probe stores
        # A head runs last, on the CPU. The cache, the graphs and all below are the frozen part's.
        self.head = head
        self._backbone = None if backbone is None else self.verified(backbone)
        self._runner: Runner | None = None
        self._kept: KeptGraph | None = None
        self._build_was_tried = False
        self._lock = threading.RLock()

    def embed(
        self, images: Images, *, root: PathLike | None = None, fps: float | None = None
    ) -> Embeddings:
        """The features [N, D] and the backbone's other outputs. An unreadable image is an error."""
        reader = Reader(images, labelled=False, root=root, fps=fps, strict=True, warm_up=False)
        return reader.read(self, Request(frozenset(self.spec.widths)))

    def warm_up(self) -> Self:
        """Do the slow first steps now: build the fast graph, open the runtime, run one image.

        Call it once when a service starts. `embed` uses a kept graph, but never builds one. With
        the cache off, the graph is held in memory and nothing is written.

        Examples:
            >>> len(probe.encoder.warm_up().embed("test/"))
            30
        """
        self.build_graph()
        self.runner()(test_pattern(self.spec.preprocessing))
        return self

    def build_graph(self) -> None:
        """Build a graph, if this backbone, device and precision can use one.

        Building takes some seconds. If the graph is already kept, the backbone is not loaded.
        """
        with self._lock:
            if self._build_was_tried or (engine := self._engine()) is None:
                return
            kept = self._kept_graph()
            status = kept.status()
            if status in (Status.MISSING, Status.DAMAGED):
                kept.build(self._frozen_backbone())
                if kept.may_write:
                    evict(kept.folder)
                status = kept.status()
            self._build_was_tried = True
            if kept.may_write:
                mark_used(kept.folder)
            if status is Status.READY and not isinstance(self._runner, KeptGraphRunner):
                self._runner = self._graph_runner(kept, engine)
            elif error := kept.export_error():
                warn(
                    f"{self.spec.title} cannot be exported as a graph ({error}), so it runs on "
                    "torch, which is slower. After upgrading torch, run `tau-probe cache clear` "
                    "to try again. Set TAU_PROBE_ENGINE=torch to stop this warning."
                )

    def verified(self, backbone: Backbone) -> Backbone:
        """`backbone` with the stored preprocessing. An error unless it is the one in `spec`."""
        stored, found = self.spec.frozen, backbone.spec
        difference = stored.in_floats().differs_from(found)
        if difference is None:
            outputs_changed = any(
                found.widths.get(name) != width for name, width in stored.widths.items()
            )
        else:
            # A module that the user passed may simply be another one, with the same weights.
            outputs_changed = difference == OTHER_OUTPUTS and bool(found.name)
        if outputs_changed:
            raise TauProbeError(
                f"This backbone gives other outputs, from the same weights, than {stored.title} "
                "did when the probe was fitted. An update of tau-probe or of the model's library "
                "may have corrected them. Fit again."
            )
        if difference:
            raise TauProbeError(
                f"This backbone has {difference} than the one that the probe was fitted on "
                f"({stored.title}). Use that one, or fit again."
            )
        backbone.spec = replace(found, preprocessing=stored.preprocessing)
        return backbone

    def backbone(self) -> Backbone:
        """The torch module, which is loaded on the first call."""
        head, frozen = self._stored_head(), self._frozen_backbone()
        return frozen if head is None else HeadedBackbone(frozen, head, self.spec)

    def _frozen_backbone(self) -> Backbone:
        with self._lock:
            if self._backbone is None:
                self._backbone = self.verified(loader.from_spec(self.spec.frozen, self.bundle))
            return self._backbone

    def _stored_head(self) -> FeatureHead | None:
        if self.spec.head is not None and self.head is None:
            raise TauProbeError(
                "These features came from a trained head, whose weights are in its probe: name "
                f"that folder as {argument('backbone')}."
            )
        return self.head

    def through_head(self, frozen: Outputs) -> dict[str, Tensor]:
        """This encoder's outputs, from those of its frozen backbone."""
        head = self._stored_head()
        return dict(frozen) if head is None else head.after(frozen)

    def with_head(self, head: FeatureHead | None, objective: str = "") -> "Encoder":
        """The same frozen backbone and cache, under another head or none."""
        frozen = self.spec.frozen
        other = self._like(head.described(frozen, objective) if head else frozen, self.runtime)
        other.head = head
        return other

    def seeing(self, preprocessing: Preprocessing) -> "Encoder":
        """The same, with another framing, window or bands."""
        return self._like(replace(self.spec, preprocessing=preprocessing), self.runtime)

    def running(self, runtime: Runtime) -> "Encoder":
        """The same backbone and cache, with another device, precision or batch size."""
        return self._like(self.spec, runtime)

    def as_its_model_sees(self) -> "Encoder":
        """The same, with the resize and crop that the model came with."""
        return self._like(self.spec.as_its_model_sees(), self.runtime)

    def _like(self, spec: BackboneSpec, runtime: Runtime) -> "Encoder":
        cache = self.cache_folder or False
        other = Encoder(
            spec, runtime, cache, backbone=self._backbone, bundle=self.bundle, graph=self.graph
        )
        other.head = self.head
        other._kept = self._kept  # A graph in memory serves every precision and framing.
        return other

    def description(self, *, patches: bool = False) -> str:
        """One line that says what runs the backbone. Only torch gives `patches`."""
        if self.spec.graph:
            return self.runtime.description(ONNX_RUNTIME.title)
        engine, runner = self._engine(), self._runner
        if runner is None:  # It is not opened just for this, as the cache may hold every image.
            on_graph = engine is not None and self._kept_graph().exists()
        else:
            on_graph = isinstance(runner, KeptGraphRunner) and not runner.has_given_up
        if engine is not None and on_graph and not patches:
            return self.runtime.description(engine.title)
        return self.runtime.description()

    def runner(self) -> Runner:
        """What takes pixels to outputs."""
        head = self._stored_head()
        return self.frozen_runner() if head is None else HeadRunner(self.frozen_runner(), head)

    def frozen_runner(self) -> Runner:
        """What runs all but a head: the int8 graph, a kept graph if there is one, or torch."""
        with self._lock:
            if self._runner is None:
                self._runner = self._int8_runner() if self.spec.graph else self._float_runner()
            return self._runner

    def _int8_runner(self) -> Runner:
        if self.graph is None:
            raise TauProbeError(
                "These features came from an int8 graph that was not stored with them. To score "
                f"images, fit with {argument('backbone')} set to the int8 probe that embedded them."
            )
        return Int8Runner(self.graph)

    def _float_runner(self) -> Runner:
        if (engine := self._engine()) is None:
            return self._torch_runner()
        kept = self._kept_graph()
        status = kept.status()
        if status is Status.READY:
            if kept.may_write:
                mark_used(kept.folder)
            return self._graph_runner(kept, engine)
        # `build_graph` has already warned of a damaged graph that it could not replace.
        if status is Status.DAMAGED and not self._build_was_tried:
            warn(
                f"The graph in {kept.folder} is damaged, so the backbone runs on torch, which is "
                "slower. The next large job, or `warm_up()` in Python, builds it again."
            )
        return self._torch_runner()

    def _torch_runner(self) -> Runner:
        device, precision = self.runtime.torch_device(), self.runtime.resolved_precision()
        return TorchRunner(self._frozen_backbone(), device, precision)

    def _graph_runner(self, kept: KeptGraph, engine: Engine) -> Runner:
        return KeptGraphRunner(kept, engine, self.runtime.resolved_precision(), self._torch_runner)

    def _engine(self) -> Engine | None:
        """What would run a kept graph. None if this encoder cannot use one."""
        if self.spec.graph or not can_have_graph(self.spec):
            return None
        if self.runtime.torch_device().type != "cpu":
            return None
        return engine_for(self.runtime.resolved_precision())

    def _kept_graph(self) -> KeptGraph:
        if self._kept is None:
            folder, may_write = self.cache_folder or cache_folder(), self.cache_folder is not None
            self._kept = KeptGraph(self.spec.frozen, folder, may_write=may_write)
        return self._kept

    def __getstate__(self) -> dict[str, Any]:
        """For Ray's workers, which can download a named backbone but may not see local files."""
        spec = self.spec
        is_local = self.bundle or spec.checkpoint or spec.name.startswith("local-dir:")
        must_carry = (is_local or not spec.name) and not self.graph
        return vars(self) | {
            "_backbone": self._frozen_backbone() if must_carry else None,
            "_runner": None,
            "_kept": None,
            "_build_was_tried": False,
            "_lock": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())


def _cache_folder_for(choice: CacheChoice) -> Path | None:
    if choice is True:
        return cache_folder()
    return Path(os.fspath(choice)) if choice else None
