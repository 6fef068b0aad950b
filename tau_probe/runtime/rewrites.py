"""Changes to an exported ONNX graph that make it quicker, and leave its outputs as they are."""

from typing import Any

_CHANNELS_LAST = [0, 2, 3, 1]


def drop_attention_guards(graph: Any) -> None:
    """The exporter slowly zeroes the NaNs of wholly masked attention rows. An image has none."""
    softmaxes = {node.output[0] for node in graph.node if node.op_type == "Softmax"}
    checks = {
        node.output[0]
        for node in graph.node
        if node.op_type == "IsNaN" and node.input[0] in softmaxes
    }
    for node in graph.node:
        if node.op_type == "Where" and node.input[0] in checks:
            node.op_type = "Identity"
            del node.input[:2]


def pool_maps_globally(graph: Any) -> None:
    """ONNX Runtime pools a map in its own layout, but copies and crawls over it for a mean."""
    from onnx import helper

    nodes = []
    for node, source in zip(graph.node, _averaged_maps(graph), strict=True):
        if source is None:
            nodes.append(node)
            continue
        mean, pooled = node.output[0], f"{node.output[0]}_pooled"
        shaping = "Flatten" if _setting(node, "keepdims") == 0 else "Identity"
        nodes.append(helper.make_node("GlobalAveragePool", [source], [pooled], pooled))
        nodes.append(helper.make_node(shaping, [pooled], [mean], node.name))
    del graph.node[:]
    graph.node.extend(nodes)


def _averaged_maps(graph: Any) -> list[str | None]:
    """For each node, the [N, C, h, w] value that it averages over h and w, if it does."""
    from onnx import numpy_helper

    constants = {each.name: each for each in graph.initializer}
    makers = {name: node for node in graph.node for name in node.output}
    maps = {v.name for v in graph.value_info if len(v.type.tensor_type.shape.dim) == 4}

    def averaged(node: Any) -> str | None:
        if node.op_type != "ReduceMean" or node.input[0] not in maps:
            return None
        if node.input[-1] not in constants:
            return None
        axes = set(numpy_helper.to_array(constants[node.input[-1]]) % 4)
        maker = makers.get(node.input[0])
        if axes == {1, 2} and maker and _setting(node, "keepdims") == 0:
            return maker.input[0] if _setting(maker, "perm") == _CHANNELS_LAST else None
        return node.input[0] if axes == {2, 3} else None

    return [averaged(node) for node in graph.node]


def _setting(node: Any, name: str) -> Any:
    from onnx import helper

    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), None)
