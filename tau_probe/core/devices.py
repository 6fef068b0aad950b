"""Where fitting and selection run, and what work on a GPU needs around it.

Features go to the device. Row numbers, classes and random draws stay on the host, so that a seed
gives the same folds and samples everywhere.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TypeVar

import torch

from .arguments import argument
from .errors import TauProbeError, brief, warn

CPU = torch.device("cpu")
# Others only run the network and score: MPS has no float64.
FULL_DEVICES = {"cuda"}
# Two threads on MPS can abort the process: https://github.com/pytorch/pytorch/issues/197805
LOCKS = {"mps": threading.RLock()}

Result = TypeVar("Result")


def one_thread_on(device: torch.device) -> AbstractContextManager[object]:
    return LOCKS.get(device.type) or nullcontext()


def is_out_of_memory(error: BaseException) -> bool:
    """MPS has no error type for it."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


@contextmanager
def using(device: torch.device) -> Iterator[None]:
    """Take the device's lock if it needs one, and report a GPU's failure under its own name."""
    try:
        with one_thread_on(device):
            yield
    except RuntimeError as error:
        if device.type == "cpu":
            raise
        remedy = f"Pass {argument('device', 'cpu')} to run without it"
        if is_out_of_memory(error):
            remedy += f", or lower {argument('batch_size')}"
        raise TauProbeError(f"The device {device} failed ({brief(error)}). {remedy}.") from error


def on_device(
    work: Callable[[torch.device], Result], device: torch.device, methods: Iterable[object]
) -> Result:
    """`work(device)`, or `work(CPU)` if the device or one of the `methods` that it runs cannot.

    A user's own scorer or strategy may count on tensors that NumPy can read.
    """
    ours = all(type(method).__module__.startswith("tau_probe.") for method in methods)
    if ours and device.type in FULL_DEVICES:
        with using(device), suppress(torch.OutOfMemoryError):
            return work(device)
        warn(f"The features do not fit in the memory of {device}, so this step uses the CPU.")
    return work(CPU)
