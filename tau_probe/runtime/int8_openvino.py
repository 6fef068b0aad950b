"""An int8 graph on OpenVINO, held to ONNX Runtime's arithmetic.

OpenVINO skips the rounding of a convolution that a sum follows. That shifts every image's features
the same way, which is enough to flag all of a set of images that are much alike.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from .engines import Session, onnx_runtime, openvino

_TOLERANCE = 0.25  # relative: one rounding that differs by chance upsets many later ones
# Any skipped rounding shows here. In a whole network, that chance would hide it.
_ONE_RESIDUAL_BLOCK = """
    <ir_version: 8, opset_import: ["" : 18]>
    block (float[1, 1, 8, 8] image) => (float[1, 1, 8, 8] features)
    <float one = {1}, float two = {2}, float step = {7},
     uint8 zero = {0}, uint8 middle = {128}, int8[1, 1, 1, 1] weight = {1}>
    {
        levels = QuantizeLinear(image, one, zero)
        x = DequantizeLinear(levels, one, zero)
        w1 = DequantizeLinear(weight, one)
        product1 = Conv(x, w1)
        steps1 = QuantizeLinear(product1, step, middle)
        branch1 = DequantizeLinear(steps1, step, middle)
        w2 = DequantizeLinear(weight, two)
        product2 = Conv(x, w2)
        steps2 = QuantizeLinear(product2, step, middle)
        branch2 = DequantizeLinear(steps2, step, middle)
        total = Add(branch1, branch2)
        result = QuantizeLinear(total, one, zero)
        features = DequantizeLinear(result, one, zero)
    }
"""


def openvino_if_it_agrees(graph: bytes, pattern: np.ndarray, at_once: int, threads: int) -> Session:
    """Otherwise ONNX Runtime, which goes first as it refuses a graph that names outside files."""
    reference = onnx_runtime(graph, "int8", at_once, threads)
    expected = reference(pattern)
    with suppress(Exception):  # OpenVINO's errors share no other type.
        session = openvino(_with_every_rounding(graph), list(expected), "fp32", at_once, threads)
        found, norm = session(pattern), np.linalg.norm
        close = all(norm(found[name] - v) <= _TOLERANCE * norm(v) for name, v in expected.items())
        if close and _rounds_before_a_sum():
            return session
    return reference


def _rounds_before_a_sum() -> bool:
    from onnx.parser import parse_model

    block = _with_every_rounding(parse_model(_ONE_RESIDUAL_BLOCK).SerializeToString())
    image = np.arange(64, dtype=np.float32).reshape(1, 1, 8, 8)
    found = openvino(block, ["features"], "fp32", 1, 1)(image)["features"]
    return np.array_equal(found, 7 * (np.round(image / 7) + np.round(2 * image / 7)))


def _with_every_rounding(quantised: bytes) -> bytes:
    """Only a rounding straight after the convolution is skipped, so put a slope of 1 between."""
    import onnx

    model = onnx.load_from_string(quantised)
    makers = {name: node for node in model.graph.node for name in node.output}

    def maker(name: str, *kinds: str) -> Any:
        """The node reached by going back from a value through nodes of these kinds."""
        for kind in kinds:
            if name not in makers or makers[name].op_type != kind:
                return None
            node, name = makers[name], makers[name].input[0]
        return node

    summed = [name for node in model.graph.node if node.op_type == "Add" for name in node.input]
    found = [maker(name, "DequantizeLinear", "QuantizeLinear", "Conv") for name in summed]
    results = {node.output[0] for node in found if node}
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        if (result := node.output[0]) in results:
            node.output[0] = f"{result}_unrounded"
            nodes.append(onnx.helper.make_node("LeakyRelu", node.output, [result], alpha=1.0))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    content: bytes = model.SerializeToString()
    return content
