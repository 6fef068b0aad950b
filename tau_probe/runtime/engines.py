"""The two CPU engines that run an ONNX graph: ONNX Runtime and OpenVINO."""

import importlib
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from tau_probe.core.errors import TauProbeError, import_extra, missing_extra

# ONNX Runtime reads this when it is imported. Its official builds send telemetry otherwise.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

Session = Callable[[np.ndarray], dict[str, np.ndarray]]  # runs one image; safe in several threads


@dataclass(frozen=True)
class Engine:
    module: str  # also its name in TAU_PROBE_ENGINE
    title: str
    extra: str  # the extra that installs it
    precisions: tuple[str, ...]  # in which it runs a float graph
    has_queue: bool  # whether it queues the images that it cannot start at once


ONNX_RUNTIME = Engine("onnxruntime", "ONNX Runtime", "onnx", ("fp32",), has_queue=False)
OPENVINO = Engine("openvino", "OpenVINO", "fast", ("fp32", "bf16"), has_queue=True)
_BY_NAME = {engine.module: engine for engine in (ONNX_RUNTIME, OPENVINO)}
# The two are about as fast in fp32, where ONNX Runtime opens sooner.
_BY_PRECISION = {"fp32": ONNX_RUNTIME, "bf16": OPENVINO}


def engine_for(precision: str) -> Engine | None:
    """The engine for fp32 or bf16 on a CPU, or None for torch. TAU_PROBE_ENGINE overrides it."""
    name = os.environ.get("TAU_PROBE_ENGINE")
    if not name:
        engine = _BY_PRECISION[precision]
        return engine if _is_installed(engine) else None
    if name == "torch":
        return None
    if name not in _BY_NAME:
        raise TauProbeError("TAU_PROBE_ENGINE must be openvino, onnxruntime or torch.")
    engine = _BY_NAME[name]
    if not _is_installed(engine):
        raise TauProbeError(missing_extra(engine.extra, f"TAU_PROBE_ENGINE={name}"))
    return engine if precision in engine.precisions else None


def _is_installed(engine: Engine) -> bool:
    """Whether the engine is there, and also onnxscript, which torch needs to export a graph."""
    return all(find_spec(module) for module in (engine.module, "onnxscript"))


def open_session(graph: bytes, extra: str, threads: int | None = None) -> Any:
    """ONNX Runtime's own session. `extra` is the extra to suggest if it is not installed."""
    runtime = import_extra("onnxruntime", extra, extra)
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # fatal only: its errors also arrive as exceptions
    options.intra_op_num_threads = threads or torch.get_num_threads()
    # Spinning threads would take the cores that decoding needs between images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as empty_folder:
        # A graph can name other files as its weights. Do not let it read any.
        setting = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(setting, empty_folder)
        return runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def onnx_runtime_session(graph: bytes, extra: str, streams: int, threads: int) -> Session:
    """It needs no setting for `streams`: each calling thread runs its own image."""
    session = open_session(graph, extra, threads)
    names = [output.name for output in session.get_outputs()]
    return lambda image: dict(zip(names, session.run(None, {"image": image}), strict=True))


def openvino_session(
    graph: Path | bytes, names: Sequence[str], precision: str, streams: int, threads: int
) -> Session:
    """Runs `streams` images at once, with `threads` threads each. From bytes, it writes nothing."""
    settings = {
        "INFERENCE_PRECISION_HINT": {"fp32": "f32", "bf16": "bf16"}[precision],
        "NUM_STREAMS": streams,
        "INFERENCE_NUM_THREADS": streams * threads,
        "ENABLE_CPU_PINNING": False,  # Two runs on one machine would pin to the same cores.
    }
    openvino = _import_openvino()
    # If two threads make a process's first conversion to NumPy at once, they deadlock on the GIL.
    np.asarray(openvino.Tensor(np.zeros(1, np.uint8)).data)
    core = openvino.Core()
    if isinstance(graph, bytes):
        model = core.compile_model(core.read_model(graph), "CPU", settings)
    else:
        if os.access(graph.parent, os.W_OK):  # Keep the compiled model, for a quicker start.
            settings["CACHE_DIR"] = str(graph.parent / precision)
        model = core.compile_model(str(graph), "CPU", settings)

    def run(image: np.ndarray) -> dict[str, np.ndarray]:
        request = model.create_infer_request()
        request.start_async(image)
        request.wait()
        return {name: request.get_tensor(name).data.copy() for name in names}

    return run


def _import_openvino() -> ModuleType:
    """Import it without its model converter, which sends telemetry as soon as it is imported."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules["openvino.tools.ovc"]
