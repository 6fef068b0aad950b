"""Running an ONNX graph of one image on the CPU, with ONNX Runtime or OpenVINO."""

import importlib
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tau_probe.backbones.network import Wanted
from tau_probe.core.errors import TauProbeError, brief, import_extra
from .runner import Pending, Runner
from .settings import cpu_capabilities

# ONNX Runtime reads this when it is imported. Its official builds report home otherwise.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

Session = Callable[[np.ndarray], dict[str, np.ndarray]]  # safe to call from several threads
Engine = Callable[[int, int], Session]  # from the images at once, and the threads for each


def fastest_first(precision: str) -> list[str]:
    """The installed runtimes that suit a precision. TAU_PROBE_ENGINE narrows them to one."""
    chosen = os.environ.get("TAU_PROBE_ENGINE")
    if chosen not in (None, "", "openvino", "onnxruntime", "torch"):
        raise TauProbeError("TAU_PROBE_ENGINE must be openvino, onnxruntime or torch.")
    cpu = cpu_capabilities()
    able = ["onnxruntime", "openvino"]
    if precision == "bf16":
        able = ["openvino"]
    elif "Intel" in str(cpu.get("cpu_name")) and cpu.get("avx512_vnni"):
        able.reverse()
    return [name for name in able if (chosen or name) == name and find_spec(name)]


class GraphRunner(Runner):
    """No image's outputs depend on the rest of its batch."""

    def __init__(self, engine: Engine, *, queues: bool = False) -> None:
        self._callers = 2 if queues else 1  # An engine with a queue should never find it empty.
        self._engine, self._cores = engine, torch.get_num_threads()
        self._sessions: dict[int, Session] = {}
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process: threads do not survive a fork
        self._lock = threading.Lock()

    def start(self, pixels: Tensor, wanted: Wanted = None) -> Pending:
        images = [image[None] for image in pixels.numpy()]
        # With an image each, the cores need not wait for one another at every layer.
        at_once = self._cores if len(images) >= self._cores else 1
        with self._lock:
            if at_once not in self._sessions:
                self._sessions[at_once] = self._engine(at_once, self._cores // at_once)
        rows = (map if at_once == 1 else self._pool().map)(self._sessions[at_once], images)
        return partial(_stacked, rows)

    def _pool(self) -> ThreadPoolExecutor:
        """One for every batch, so a core that ends its share of one goes on to the next."""
        with self._lock:
            if os.getpid() not in self._pools:
                threads = self._callers * self._cores
                self._pools[os.getpid()] = ThreadPoolExecutor(threads, "tau-probe-graph")
            return self._pools[os.getpid()]


def _stacked(coming: Iterable[dict[str, np.ndarray]]) -> dict[str, Tensor]:
    rows = list(coming)
    return {name: torch.from_numpy(np.concatenate([row[name] for row in rows])) for name in rows[0]}


def open_session(graph: bytes, purpose: str, threads: int | None = None) -> Any:
    runtime = import_extra("onnxruntime", purpose, purpose)
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads or torch.get_num_threads()
    # Spinning threads would take the cores that decoding needs between images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as nothing:
        # A graph can name outside files for its weights. It finds none.
        setting = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(setting, nothing)
        try:
            return runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no other type.
            raise TauProbeError(f"The {purpose} graph does not load: {brief(error)}") from error


def onnx_runtime(graph: bytes, purpose: str, at_once: int, threads: int) -> Session:
    session = open_session(graph, purpose, threads)
    names = [output.name for output in session.get_outputs()]
    return lambda image: dict(zip(names, session.run(None, {"image": image}), strict=True))


def openvino(
    graph: Path | bytes, names: Sequence[str], precision: str, at_once: int, threads: int
) -> Session:
    """What it compiles from a file is kept beside it."""
    settings = {
        "INFERENCE_PRECISION_HINT": {"fp32": "f32", "bf16": "bf16"}[precision],
        "NUM_STREAMS": at_once,
        "INFERENCE_NUM_THREADS": at_once * threads,
        "ENABLE_CPU_PINNING": False,  # Two runs on one machine would pin to the same cores.
    }
    core = _import_openvino().Core()
    if isinstance(graph, Path):
        settings["CACHE_DIR"] = str(graph.parent / precision)
    source = str(graph) if isinstance(graph, Path) else core.read_model(graph)
    model = core.compile_model(source, "CPU", settings)

    def run(image: np.ndarray) -> dict[str, np.ndarray]:
        request = model.create_infer_request()
        request.start_async(image)
        request.wait()
        return {name: request.get_tensor(name).data.copy() for name in names}

    return run


def _import_openvino() -> ModuleType:
    """Without its model converter, which reports home as soon as it is imported."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules["openvino.tools.ovc"]
