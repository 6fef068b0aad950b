"""int8 on the CPU: quantising a backbone, and running the result with ONNX Runtime."""

import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tau_probe.core.errors import TauProbeError, brief, import_extra
from .backbone import Backbone, test_pattern
from .network import Wanted
from .tracing import to_onnx, tracing

CALIBRATION_IMAGES = 64


class _Listed(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        outputs = self.backbone(image)
        return tuple(outputs[name] for name in self.backbone.spec.widths)


def require_extra() -> None:
    for module in ("onnxruntime", "onnxscript"):
        import_extra(module, "int8", "int8")


def quantise(backbone: Backbone, images: Iterable[np.ndarray]) -> bytes:
    """`images` are uint8 [H, W, 3] at the network's size, and set its activations' ranges.

    The graph takes one image at a time, so that no score depends on the rest of a batch.
    """
    from onnxruntime import quantization as q

    # 7-bit weights cannot overflow on CPUs without VNNI, so every CPU gives the same features.
    common: dict[str, Any] = {"per_channel": True, "reduce_range": True}
    weights = {
        kind: sum(m.weight.numel() for m in backbone.modules() if isinstance(m, kind))
        for kind in (nn.Conv2d, nn.Linear)
    }
    with tracing(), tempfile.TemporaryDirectory() as folder:
        example = test_pattern(backbone.spec.preprocessing)
        model = to_onnx(_Listed(backbone), example, list(backbone.spec.widths))
        del model.graph.value_info[:]  # The quantiser infers shapes again, and trips on these.
        _drop_attention_guards(model.graph)
        floats, quantised = Path(folder, "floats.onnx"), Path(folder, "int8.onnx")
        floats.write_bytes(model.SerializeToString())
        if weights[nn.Linear] > weights[nn.Conv2d]:
            # A transformer's activations have outliers that no fixed range suits.
            q.quantize_dynamic(floats, quantised, op_types_to_quantize=["MatMul"], **common)
        else:
            feeds = ({"image": image[None]} for image in images)
            q.quantize_static(
                floats,
                quantised,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                op_types_to_quantize=["Conv", "Add", "Relu", "Clip", "MaxPool"],
                activation_type=q.QuantType.QUInt8,
                extra_options={"CalibMovingAverage": True},
                **common,
            )
        return quantised.read_bytes()


def _drop_attention_guards(graph: Any) -> None:
    """The exporter slowly zeroes the NaNs of wholly masked attention rows. An image has none."""
    softmaxes = {node.output[0] for node in graph.node if node.op_type == "Softmax"}
    checks = {
        node.output[0]: node
        for node in graph.node
        if node.op_type == "IsNaN" and node.input[0] in softmaxes
    }
    for node in list(graph.node):
        if node.op_type == "Where" and node.input[0] in checks:
            graph.node.remove(checks[node.input[0]])
            node.op_type = "Identity"
            del node.input[:2]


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


class Int8Runner:
    def __init__(self, graph: bytes) -> None:
        self._threads = torch.get_num_threads()
        self._on_all_cores = open_session(graph, "int8", self._threads)
        self._on_one_core = open_session(graph, "int8", 1)
        self._names = [output.name for output in self._on_one_core.get_outputs()]

    def __call__(self, pixels: Tensor, wanted: Wanted = None) -> dict[str, Tensor]:
        if wanted and "patches" in wanted:
            raise TauProbeError("Patch features do not run in int8. Leave out --precision int8.")
        feeds = [{"image": image[None]} for image in pixels.numpy()]
        if len(feeds) < self._threads:
            rows = [self._on_all_cores.run(None, feed) for feed in feeds]
        else:  # With an image each, the cores need not wait for one another at every layer.
            with ThreadPoolExecutor(self._threads, "tau-probe-int8") as pool:
                rows = list(pool.map(partial(self._on_one_core.run, None), feeds))
        columns = (torch.from_numpy(np.concatenate(each)) for each in zip(*rows, strict=True))
        return dict(zip(self._names, columns, strict=True))
