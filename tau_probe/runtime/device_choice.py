"""Trying a device before it is trusted."""

from functools import cache
from typing import NamedTuple

import torch
from torch.nn import functional

from tau_probe.core.devices import CPU, one_thread_on
from tau_probe.core.errors import TauProbeError, brief

# torch reports a backend that it was built without as an AssertionError or an ImportError.
_DEVICE_ERRORS = (RuntimeError, AssertionError, ImportError)


class Automatic(NamedTuple):
    device: torch.device
    reason: str = ""  # names a GPU that is there and failed its trial


@cache
def automatic_device() -> Automatic:
    """The GPU that torch was built for, if there is one and it works. Otherwise the CPU."""
    gpu = torch.accelerator.current_accelerator()
    # CUDA counts a card even if its driver is too old to use, which `is_available` hides.
    if gpu is None or not torch.accelerator.device_count():
        return Automatic(CPU)
    try:
        _try(gpu)
    except _DEVICE_ERRORS as error:
        return Automatic(CPU, f"{gpu} was passed over: {brief(error)}")
    return Automatic(gpu)


def passed_over() -> str:
    """Why `auto` passed over a GPU, if it has been asked to choose. This starts no trial."""
    return automatic_device().reason if automatic_device.cache_info().currsize else ""


def named_device(name: str) -> torch.device:
    """The device with its full name, such as cuda:0. An error unless it works."""
    try:
        with one_thread_on(torch.device(name)):
            device = torch.empty(0, device=name).device
        if device != CPU:
            _try(device)
    except _DEVICE_ERRORS as error:
        raise TauProbeError(f"Cannot use the device {name!r}: {brief(error)}") from error
    return device


@cache
def _try(device: torch.device) -> None:
    """Compute something: memory can be allocated and copied on a card that has no kernels."""
    with one_thread_on(device):
        pixels = torch.ones(1, 3, 4, 4, device=device)
        features = functional.conv2d(pixels, pixels).relu().flatten(1)
        (features @ features).cpu()
