"""The interface that runs a backbone, on torch or on a graph."""

from collections.abc import Callable

from torch import Tensor

from tau_probe.backbones.network import Wanted

Pending = Callable[[], dict[str, Tensor]]  # waits for a batch's outputs, and gives them


class Runner:
    """Takes uint8 [N, H, W, 3] to float32 outputs on the CPU. It may give more than `wanted`."""

    def start(self, pixels: Tensor, wanted: Wanted = None) -> Pending:
        """Begin a batch. A runtime with threads of its own returns before it is done."""
        raise NotImplementedError

    def __call__(self, pixels: Tensor, wanted: Wanted = None) -> dict[str, Tensor]:
        return self.start(pixels, wanted)()
