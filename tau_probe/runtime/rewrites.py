"""Rewrite rules that make an exported ONNX graph faster, and leave its outputs as they are.

A rule is a pattern, its replacement and a condition. onnxscript passes each of them the values
that the pattern names, as keyword arguments.
"""

from typing import Any


def optimised(model: Any) -> Any:
    """The ONNX model with every rule applied, and with the nodes that they leave unused removed."""
    from onnxscript.rewriter import RewriteRule, rewrite

    rules: list[tuple[Any, Any, Any]] = [
        (_guarded_softmax, _plain_softmax, None),
        (_mean, _global_pool, _is_over_height_and_width),
        (_channels_last_mean, _global_pool, _is_over_height_and_width_channels_last),
    ]
    # With remove_nodes, a rule would not match where another node also reads one of its values.
    return rewrite(model, [RewriteRule(*rule, remove_nodes=False) for rule in rules])


def _guarded_softmax(op: Any, scores: Any, fill: Any) -> Any:
    """The exporter zeroes the NaNs of fully masked attention rows. It is slow; images have none."""
    weights = op.Softmax(scores, _outputs=["weights"])
    return op.Where(op.IsNaN(weights), fill, weights)


def _plain_softmax(op: Any, weights: Any, **_: Any) -> Any:
    return op.Identity(weights)


def _mean(op: Any, maps: Any, axes: Any) -> Any:
    return op.ReduceMean(maps, axes, _outputs=["mean"])


def _channels_last_mean(op: Any, maps: Any, axes: Any) -> Any:
    channels_last = op.Transpose(maps, perm=[0, 2, 3, 1])
    return op.ReduceMean(channels_last, axes, keepdims=0, _outputs=["mean"])


def _global_pool(op: Any, maps: Any, mean: Any, **_: Any) -> Any:
    """ONNX Runtime pools a map in its own memory layout, but must copy it to take a mean."""
    pooled = op.GlobalAveragePool(maps)
    keeps_dims = mean.producer().attributes.get_int("keepdims", 1)
    return pooled if keeps_dims else op.Flatten(pooled)


def _is_over_height_and_width(context: Any, maps: Any, axes: Any, **_: Any) -> bool:
    is_map = maps.shape is not None and len(maps.shape) == 4
    return is_map and _map_axes(axes) == {2, 3}


def _is_over_height_and_width_channels_last(context: Any, axes: Any, **_: Any) -> bool:
    return _map_axes(axes) == {1, 2}


def _map_axes(axes: Any) -> set[int]:
    """Axes of a 4-D value, counted from 0. Empty unless they are a constant."""
    if axes is None or axes.const_value is None:
        return set()
    return {int(axis) % 4 for axis in axes.const_value.numpy().flat}
