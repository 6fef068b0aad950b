"""int8 on the CPU: quantising a backbone, and running the result."""

import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from tau_probe.backbones.backbone import Backbone, test_pattern
from tau_probe.backbones.network import Wanted
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.errors import TauProbeError, import_extra
from .engines import GraphRunner, fastest_first, onnx_runtime
from .int8_openvino import openvino_if_it_agrees
from .onnx_graph import graph_of, tracing
from .runner import Pending

CALIBRATION_IMAGES = 64


def require_extra() -> None:
    for module in ("onnxruntime", "onnxscript"):
        import_extra(module, "int8", "int8")


def quantise(backbone: Backbone, images: Iterable[np.ndarray]) -> bytes:
    """`images` are uint8 [H, W, 3] at the network's size, and set its activations' ranges.

    The graph takes one image at a time, so that no score depends on the rest of a batch.
    """
    from onnxruntime import quantization as q

    # 7-bit weights cannot overflow on CPUs without VNNI, so features agree across CPUs.
    common: dict[str, Any] = {"per_channel": True, "reduce_range": True}
    weights = {
        kind: sum(m.weight.numel() for m in backbone.modules() if isinstance(m, kind))
        for kind in (nn.Conv2d, nn.Linear)
    }
    with tracing(), tempfile.TemporaryDirectory() as folder:
        example = test_pattern(backbone.spec.preprocessing)
        model = graph_of(backbone, example, list(backbone.spec.widths))
        del model.graph.value_info[:]  # The quantiser infers shapes again, and trips on these.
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


class Int8Runner(GraphRunner):
    def __init__(self, graph: bytes, preprocessing: Preprocessing) -> None:
        # OpenVINO is slow with ranges that are found for each image.
        if fastest_first("int8")[:1] == ["openvino"] and b"DynamicQuantizeLinear" not in graph:
            pattern = test_pattern(preprocessing).numpy()
            super().__init__(partial(openvino_if_it_agrees, graph, pattern), queues=True)
        else:
            super().__init__(partial(onnx_runtime, graph, "int8"))

    def start(self, pixels: Tensor, wanted: Wanted = None) -> Pending:
        if wanted and "patches" in wanted:
            raise TauProbeError("Patch features do not run in int8. Leave out --precision int8.")
        return super().start(pixels)
