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
from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, import_extra
from .engines import ONNX_RUNTIME, onnx_runtime_session
from .graph_runner import GraphRunner
from .onnx_graph import graph_of, tracing
from .runner import Pending

CALIBRATION_IMAGES = 64  # for the activations' ranges; a round number, not tuned


def require_extra() -> None:
    for module in ("onnxruntime", "onnxscript"):
        import_extra(module, "int8", "int8")


def quantise(backbone: Backbone, images: Iterable[np.ndarray]) -> bytes:
    """The backbone as an int8 ONNX graph of one image.

    `images` are uint8 [H, W, 3] at the network's input size, and set its activations' ranges.
    """
    from onnxruntime import quantization

    # 7-bit weights cannot overflow on CPUs without VNNI, so features agree across CPUs.
    common: dict[str, Any] = {"per_channel": True, "reduce_range": True}
    weights = {
        kind: sum(m.weight.numel() for m in backbone.modules() if isinstance(m, kind))
        for kind in (nn.Conv2d, nn.Linear)
    }
    with tracing(), tempfile.TemporaryDirectory() as folder:
        example = test_pattern(backbone.spec.preprocessing)
        model = graph_of(backbone, example, list(backbone.spec.widths))
        del model.graph.value_info[:]  # The quantiser infers shapes again, and fails on these.
        floats, quantised = Path(folder, "floats.onnx"), Path(folder, "int8.onnx")
        floats.write_bytes(model.SerializeToString())
        if weights[nn.Linear] > weights[nn.Conv2d]:
            # A transformer's activations have outliers that no fixed range suits.
            quantization.quantize_dynamic(
                floats, quantised, op_types_to_quantize=["MatMul"], **common
            )
        else:
            feeds = ({"image": image[None]} for image in images)
            quantization.quantize_static(
                floats,
                quantised,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                op_types_to_quantize=["Conv", "Add", "Relu", "Clip", "MaxPool"],
                activation_type=quantization.QuantType.QUInt8,
                extra_options={"CalibMovingAverage": True},
                **common,
            )
        return quantised.read_bytes()


class Int8Runner(GraphRunner):
    """Always on ONNX Runtime.

    OpenVINO skips the rounding of a convolution that a sum follows. That shifts every image's
    features the same way, which is enough to flag a whole set of similar known images.
    """

    def __init__(self, graph: bytes) -> None:
        remedy = "Upgrade onnxruntime, or fit the probe again in another precision."
        super().__init__(ONNX_RUNTIME, partial(onnx_runtime_session, graph, "int8"), remedy)

    def start(self, pixels: Tensor, wanted: Wanted = None) -> Pending:
        if wanted and "patches" in wanted:
            raise TauProbeError(
                f"Patch features do not run in int8. Leave out {argument('precision', 'int8')}."
            )
        return super().start(pixels)
