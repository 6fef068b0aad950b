"""Turning a module into an ONNX model."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tau_probe.backbones.library_logs import errors_only, root_logger_spared
from tau_probe.core.errors import TauProbeError, brief
from .rewrites import optimised

_EXPORTERS = ("torch.onnx", "torch.export", "torch._export", "torch.fx", "onnxscript", "onnx_ir")


@contextmanager
def tracing() -> Iterator[None]:
    """Silence the exporters' logs and warnings, and turn their failures into our error."""
    try:
        with (
            errors_only(*_EXPORTERS),
            root_logger_spared(),
            warnings.catch_warnings(),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            # By module, as the filters are shared with the calling program's other threads.
            warnings.filterwarnings("ignore", module=r"torch|onnx|timm|transformers|copyreg")
            yield
    except (TauProbeError, OSError):
        raise
    except Exception as error:  # The exporters raise whatever the traced code does.
        raise TauProbeError(f"This backbone cannot be made into a graph: {brief(error)}") from error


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


class _OutputsInOrder(nn.Module):
    """The exporter names outputs by position, so it needs a tuple and not a dict."""

    def __init__(self, backbone: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.backbone, self.names = backbone, names

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        outputs = self.backbone(image)
        return tuple(outputs[name] for name in self.names)


def graph_of(backbone: nn.Module, example: Tensor, names: Sequence[str]) -> Any:
    """The ONNX model that takes one image like `example` to a backbone's named outputs."""
    return optimised(to_onnx(_OutputsInOrder(backbone, names), example, names))
