"""The fastest CPU runtime that is installed, on a graph that is built once and kept.

A kept graph also spares a run the import of the backbone's library. Whatever goes wrong with
one, torch runs the backbone instead.
"""

import hashlib
import json
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from tau_probe.backbones.backbone import Backbone, test_pattern
from tau_probe.backbones.network import Wanted
from tau_probe.backbones.spec import BackboneSpec
from tau_probe.core.errors import TauProbeError
from tau_probe.core.files import replacing
from tau_probe.runtime import engines
from tau_probe.runtime.onnx_graph import graph_of, tracing
from tau_probe.runtime.runner import Pending, Runner
from tau_probe.runtime.settings import Runtime, TorchRunner
from . import cache

IMAGES_THAT_REPAY = 100  # Building takes some seconds, once for each backbone and machine.
WEIGHTS_THAT_REPAY = (5e6, 4e8)  # Smaller networks gain little; larger exceed ONNX's 2 GB.
_TOLERANCE = {"fp32": 1e-3, "bf16": 0.1}  # against torch in fp32, relative


def engine_names(spec: BackboneSpec, runtime: Runtime) -> list[str]:
    """What could run this backbone's graph, fastest first."""
    names = engines.fastest_first(runtime.resolved_precision())
    # Modules and encoders trained here change too often to repay a graph.
    lasting = spec.name and spec.library != "encoder"
    suits = lasting and runtime.torch_device().type == "cpu" and find_spec("onnxscript")
    return names if suits else []


class FastestRunner(Runner):
    """Uses the graph for pooled outputs at the backbone's own size, and torch for the rest."""

    def __init__(
        self, spec: BackboneSpec, runtime: Runtime, backbone: Callable[[], Backbone], folder: Path
    ) -> None:
        self.may_build = False
        self._spec, self._runtime, self._backbone = spec, runtime, backbone
        self._precision, self._engines = runtime.resolved_precision(), engine_names(spec, runtime)
        seen = spec.preprocessing
        key = [
            spec.title,
            spec.weights,
            spec.signature,
            spec.widths,
            seen.size,
            seen.mean,
            seen.std,
        ]
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
        self._folder = folder / f"{cache.GRAPH_PREFIX}{digest[:24]}"
        self._graph: engines.GraphRunner | None = None
        self._torch: TorchRunner | None = None
        self._failed = False
        self._lock = threading.Lock()

    def start(self, pixels: Tensor, wanted: Wanted = None) -> Pending:
        suits = pixels.shape[1:3] == self._spec.preprocessing.size
        suits = suits and "patches" not in (wanted or ())
        with self._lock:
            if suits and self._graph is None and not self._failed:
                self._open(len(pixels))
            graph = self._graph if suits else None
            if graph is None and self._torch is None:
                self._torch = TorchRunner(self._backbone(), self._runtime)
        if graph is not None:
            return graph.start(pixels)
        assert self._torch is not None
        return self._torch.start(pixels, wanted)

    def _open(self, images: int) -> None:
        if not os.path.exists(self._folder):
            if not self.may_build:
                return
            self._build(self._backbone())
        for name in self._engines if os.path.exists(self._folder / "model.onnx") else []:
            with suppress(Exception):  # The runtimes' errors share no other type.
                self._graph = self._checked(name, images)
            if self._graph is not None:
                cache.mark_used(self._folder)
                return
        self._failed = True

    def _checked(self, name: str, images: int) -> engines.GraphRunner | None:
        """The graph on one runtime, if it gives what torch gave when it was built."""
        path = self._folder / "model.onnx"
        engine = partial(engines.openvino, path, list(self._spec.widths), self._precision)
        if name == "onnxruntime":
            engine = partial(engines.onnx_runtime, path.read_bytes(), "onnx")
        graph = engines.GraphRunner(engine, queues=name == "openvino")
        # As many images as make the runner open the session that this batch will use.
        copies = torch.get_num_threads() if images >= torch.get_num_threads() else 1
        found = graph(test_pattern(self._spec.preprocessing).repeat(copies, 1, 1, 1))
        agrees = all(
            (found[output][:1] - value).norm() <= _TOLERANCE[self._precision] * value.norm()
            for output, value in load_file(self._folder / "expected.safetensors").items()
        )
        return graph if agrees else None

    def _build(self, backbone: Backbone) -> None:
        weights = sum(parameter.numel() for parameter in backbone.network.image_parameters())
        if not WEIGHTS_THAT_REPAY[0] <= weights <= WEIGHTS_THAT_REPAY[1]:
            return
        pattern, names = test_pattern(self._spec.preprocessing), list(self._spec.widths)
        model = backbone.at(self._spec.preprocessing.size)
        # The folder may be read-only, or another run may be first. A failed export leaves it empty.
        with suppress(TauProbeError), replacing(self._folder) as scratch:
            scratch.mkdir()
            with suppress(TauProbeError), tracing():
                content = graph_of(model, pattern, names).SerializeToString()
                outputs = model(pattern)
                expected = {name: outputs[name].clone().contiguous() for name in names}
                save_file(expected, scratch / "expected.safetensors")
                (scratch / "model.onnx").write_bytes(content)
        cache.evict(self._folder)
