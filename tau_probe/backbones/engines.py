"""Running an ONNX graph of one image on the CPU, with ONNX Runtime or OpenVINO."""

import importlib
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tau_probe.core.errors import TauProbeError, brief, import_extra
from .network import Wanted
from .runner import Pending, Runner

# ONNX Runtime reads this when it is imported. Its official builds report home otherwise.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

Session = Callable[[np.ndarray], dict[str, np.ndarray]]  # safe to call from several threads
Engine = Callable[[int, int], Session]  # from the images at once, and the threads for each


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
    path: Path, names: Sequence[str], precision: str, at_once: int, threads: int
) -> Session:
    """What it compiles is kept beside the graph."""
    settings = {
        "INFERENCE_PRECISION_HINT": {"fp32": "f32", "bf16": "bf16"}[precision],
        "NUM_STREAMS": at_once,
        "INFERENCE_NUM_THREADS": at_once * threads,
        "ENABLE_CPU_PINNING": False,  # Two runs on one machine would pin to the same cores.
        "CACHE_DIR": str(path.parent / precision),
    }
    model = _import_openvino().Core().compile_model(str(path), "CPU", settings)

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
