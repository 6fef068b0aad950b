"""A backbone's ONNX graph, which is built once and kept in the cache folder, or else in memory.

Running a kept graph also spares a process the import of the backbone's library.
"""

import hashlib
import json
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

from tau_probe.backbones.backbone import Backbone, test_pattern
from tau_probe.backbones.network import Wanted
from tau_probe.backbones.spec import BackboneSpec
from tau_probe.core.errors import TauProbeError, brief, warn
from tau_probe.core.files import file_hash, remove, replacing
from . import engines
from .engines import Engine
from .graph_runner import GraphRunner
from .onnx_graph import graph_of, tracing
from .runner import Pending, Runner

FOLDER_PREFIX = "graph-v2-"
MIN_WEIGHTS = 5_000_000  # Smaller networks gain little from a graph.
MAX_WEIGHTS = 400_000_000  # Larger ones come close to the 2 GB limit of an ONNX file.
# The relative error allowed against torch in fp32: above rounding, and below a wrong graph's.
_TOLERANCE = {"fp32": 1e-3, "bf16": 0.1}

# A graph's folder holds these three files,
MODEL_FILE = "model.onnx"
_EXPECTED_FILE = "expected.safetensors"  # torch's outputs for the test pattern
_CHECKSUM_FILE = "checksum.txt"
# or only this one, so that later runs need not load the backbone to learn that it has no graph.
_NO_GRAPH_FILE = "no-graph.txt"  # the exporter's error, or empty if the size rules a graph out


class Status(Enum):
    READY = auto()
    NO_GRAPH = auto()  # The backbone is too small, too large, or cannot be exported.
    MISSING = auto()
    DAMAGED = auto()


def can_have_graph(spec: BackboneSpec) -> bool:
    """Whether a graph could pay off, as far as is known without loading the backbone."""
    if not spec.name or spec.library == "encoder":
        return False  # A user's module, or an encoder trained here, changes too often.
    return spec.preprocessing.mode != "area"  # A graph takes inputs of one size.


class KeptGraph:
    """One backbone's folder in the cache. It serves every engine and both float precisions.

    Unless it `may_write`, it only reads that folder, and what it builds stays in memory.
    """

    def __init__(self, spec: BackboneSpec, cache_folder: Path, *, may_write: bool) -> None:
        self.spec, self.may_write = spec, may_write
        self._in_memory: dict[str, bytes] = {}  # the files that it would have written
        inputs = spec.preprocessing
        identity = [spec.title, spec.weights, spec.signature, spec.widths]
        key = json.dumps([*identity, inputs.size, inputs.mean, inputs.std], sort_keys=True)
        digest = hashlib.sha256(key.encode()).hexdigest()
        self.folder = cache_folder / f"{FOLDER_PREFIX}{digest[:24]}"

    def status(self) -> Status:
        if self._in_memory:
            return Status.READY if MODEL_FILE in self._in_memory else Status.NO_GRAPH
        if not os.path.exists(self.folder):
            return Status.MISSING
        if os.path.exists(self.folder / _NO_GRAPH_FILE):
            return Status.NO_GRAPH
        try:
            is_intact = (self.folder / _CHECKSUM_FILE).read_bytes() == _checksum(self.folder)
        except OSError:
            is_intact = False
        return Status.READY if is_intact else Status.DAMAGED

    def exists(self) -> bool:
        """Quicker than `status`, as it does not check the files."""
        return MODEL_FILE in self._in_memory or os.path.exists(self.folder / MODEL_FILE)

    def export_error(self) -> str:
        """Why the backbone could not be exported. Empty if it could, or if it was not tried."""
        try:
            return self._read(_NO_GRAPH_FILE).decode("utf-8", "replace")
        except (OSError, KeyError):
            return ""

    def _read(self, name: str) -> bytes:
        return self._in_memory[name] if self._in_memory else (self.folder / name).read_bytes()

    def build(self, backbone: Backbone) -> None:
        """Make the graph, or a note that there is none. An unwritable cache is only a warning."""
        weights = sum(parameter.numel() for parameter in backbone.network.image_parameters())
        is_worthwhile = MIN_WEIGHTS <= weights <= MAX_WEIGHTS

        def files() -> dict[str, bytes]:
            return self._exported(backbone) if is_worthwhile else {_NO_GRAPH_FILE: b""}

        if not self.may_write:
            self._in_memory = files()
            return
        if self.status() is Status.DAMAGED:
            with suppress(OSError):  # If it stays, writing fails below.
                remove(self.folder)
        try:
            with replacing(self.folder) as scratch:
                scratch.mkdir()
                for name, content in files().items():
                    (scratch / name).write_bytes(content)
                if (scratch / MODEL_FILE).exists():
                    (scratch / _CHECKSUM_FILE).write_bytes(_checksum(scratch))
        except (TauProbeError, OSError) as error:
            # The write also fails, harmlessly, if another run finished its own first.
            if is_worthwhile and self.status() in (Status.MISSING, Status.DAMAGED):
                warn(
                    f"The backbone's graph cannot be kept in {self.folder.parent} "
                    f"({brief(error.__cause__ or error)}), so it runs on torch, which is slower. "
                    "Set TAU_PROBE_CACHE to a folder that can be written."
                )

    def _exported(self, backbone: Backbone) -> dict[str, bytes]:
        pattern = test_pattern(self.spec.preprocessing)
        names = list(self.spec.widths)
        model = backbone.at(self.spec.preprocessing.size)
        try:
            with tracing():
                content = graph_of(model, pattern, names).SerializeToString()
                outputs = model(pattern)
        except TauProbeError as error:
            return {_NO_GRAPH_FILE: brief(error.__cause__ or error).encode()}
        expected = {name: outputs[name].clone().contiguous() for name in names}
        return {MODEL_FILE: content, _EXPECTED_FILE: save(expected)}

    def open(self, engine: Engine, precision: str, batch_size: int) -> GraphRunner | None:
        """The graph on `engine`. None, with a warning, if it does not give torch's outputs."""
        if engine is engines.OPENVINO:
            graph = self.folder / MODEL_FILE if self.may_write else self._read(MODEL_FILE)
            opener = partial(engines.openvino_session, graph, list(self.spec.widths), precision)
        else:
            opener = partial(engines.onnx_runtime_session, self._read(MODEL_FILE), engine.extra)
        runner = GraphRunner(engine, opener, "Set TAU_PROBE_ENGINE=torch to run without it.")
        # Check the session that a batch of this size will use, as each takes time to open.
        copies = runner.images_at_once(batch_size)
        found = runner(test_pattern(self.spec.preprocessing).repeat(copies, 1, 1, 1))
        if all(
            (found[name][:1] - expected).norm() <= _TOLERANCE[precision] * expected.norm()
            for name, expected in load(self._read(_EXPECTED_FILE)).items()
        ):
            return runner
        warn(
            f"In {precision}, {engine.title} gives other outputs for {self.spec.title} than torch "
            "does, so it runs on torch, which is slower. Set TAU_PROBE_ENGINE=torch to skip this "
            "check."
        )
        return None


def _checksum(folder: Path) -> bytes:
    return " ".join(file_hash(folder / name) for name in (MODEL_FILE, _EXPECTED_FILE)).encode()


class KeptGraphRunner(Runner):
    """Runs a kept graph, and torch for what a graph cannot give: patches, and other input sizes.

    Each is opened when a batch first needs it.
    """

    def __init__(
        self, kept: KeptGraph, engine: Engine, precision: str, open_torch: Callable[[], Runner]
    ) -> None:
        self._kept = kept
        self._open_graph = partial(kept.open, engine, precision)
        self._open_torch = open_torch
        self._graph: GraphRunner | None = None
        self._graph_was_tried = False
        self._torch: Runner | None = None
        self._lock = threading.Lock()

    def start(self, pixels: Tensor, wanted: Wanted = None) -> Pending:
        has_own_size = pixels.shape[1:3] == self._kept.spec.preprocessing.size
        if has_own_size and "patches" not in (wanted or ()):
            try:
                if (graph := self._graph_runner(len(pixels))) is not None:
                    return graph.start(pixels)
            except (TauProbeError, OSError):
                # Sessions are opened from the file, which may have been evicted or cleared by now.
                if self._kept.status() is Status.READY:
                    raise
                self._give_up_graph()
        return self._torch_runner().start(pixels, wanted)

    @property
    def has_given_up(self) -> bool:
        """Whether torch now runs everything."""
        return self._graph_was_tried and self._graph is None

    def _graph_runner(self, batch_size: int) -> GraphRunner | None:
        with self._lock:
            if not self._graph_was_tried:
                self._graph = self._open_graph(batch_size)
                self._graph_was_tried = True
            return self._graph

    def _give_up_graph(self) -> None:
        with self._lock:
            self._graph = None
            self._graph_was_tried = True
        warn(
            "The backbone's graph was deleted from the cache while in use, so it now runs on "
            "torch, which is slower. If the cache is full, raise TAU_PROBE_CACHE_GB."
        )

    def _torch_runner(self) -> Runner:
        with self._lock:
            if self._torch is None:
                self._torch = self._open_torch()
            return self._torch
