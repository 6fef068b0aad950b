"""Where fitting and selection run.

Features go to the device. Row numbers, classes and random draws stay on the host, so that a seed
gives the same folds and samples everywhere.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from .errors import warn

CPU = torch.device("cpu")
# Others only run the network and score: MPS has no float64, and is not safe in threads.
FULL_DEVICES = {"cuda"}

Result = TypeVar("Result")


def on_device(
    work: Callable[[torch.device], Result], device: torch.device, methods: Iterable[object]
) -> Result:
    """`work(device)`, or `work(CPU)` if the device or one of the `methods` that it runs cannot.

    A user's own scorer or strategy may count on tensors that NumPy can read.
    """
    ours = all(type(method).__module__.startswith("tau_probe.") for method in methods)
    if ours and device.type in FULL_DEVICES:
        try:
            return work(device)
        except torch.OutOfMemoryError:
            warn(f"The features do not fit in the memory of {device}, so this step uses the CPU.")
    return work(CPU)
