"""Turning a module into an ONNX model."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tau_probe.core.errors import TauProbeError, brief


@contextmanager
def tracing() -> Iterator[None]:
    """Silence the exporters' notes on their own internals, and name their failures."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    except (TauProbeError, OSError):
        raise
    except Exception as error:  # The exporters raise whatever the traced code does.
        raise TauProbeError(f"This backbone cannot be made into a graph: {brief(error)}") from error
    finally:
        logging.disable(before)


def to_onnx(module: nn.Module, example: Tensor, outputs: Sequence[str], shapes: Any = None) -> Any:
    program = torch.onnx.export(
        module.eval(),
        (example,),
        input_names=["image"],
        output_names=list(outputs),
        dynamic_shapes=shapes,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    return program.model_proto
