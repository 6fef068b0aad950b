"""Reading every tensor in a checkpoint, with nothing in the file imported or run."""

import argparse
import os
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError

State = dict[str, Tensor]

CHOICE = "::"  # between a checkpoint's path and the name of one network in it
NESTING = "/"  # between the keys of nested containers, as a dot is within one state_dict
_FILE_IN_FOLDER = "model.safetensors"  # as the transformers Trainer and Accelerate name it
# All that a file may call: the functions that make a tensor from its stored bytes.
_TENSOR_BUILDERS = ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")


class WeightsFile(NamedTuple):
    """What was read from a user's checkpoint."""

    path: str
    choice: str  # the network that the user named, or empty
    state: State
    arguments: dict[str, Any]  # of the training script, if it stored its argparse namespace


def file_and_choice(checkpoint: str) -> tuple[str, str]:
    """Split `last.ckpt::teacher`. A folder stands for the weights in it."""
    path, choice = checkpoint, ""
    if CHOICE in checkpoint and not os.path.exists(checkpoint):
        path, _, choice = checkpoint.rpartition(CHOICE)
    if os.path.isdir(path):
        path = os.path.join(path, _FILE_IN_FOLDER)
    if not os.path.isfile(path):
        raise TauProbeError(
            f"The checkpoint {path} is missing. Say where it is with {argument('checkpoint')}."
        )
    return path, choice


def read_checkpoint(checkpoint: str) -> WeightsFile:
    path, choice = file_and_choice(checkpoint)
    try:
        stored = load_file(path) if path.endswith(".safetensors") else _unpickled(path)
        # torch.compile puts `_orig_mod` in the names of what it wraps.
        state = {name.replace("_orig_mod.", ""): value for name, value in _tensors(stored, set())}
    except Exception as error:  # A damaged pickle can raise anything.
        raise TauProbeError(
            f"{path} is damaged, or is not a file of torch.save or safetensors. If it is "
            "TorchScript or ONNX, save the model's state_dict instead."
        ) from error
    return WeightsFile(path, choice, state, _arguments(stored))


def _unpickled(path: str) -> Any:
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        # The file names other objects. TorchScript and tar archives never get here: the call
        # above refuses them with another error.
        inert = SimpleNamespace(
            __name__="inert",
            Unpickler=_InertUnpickler,
            load=lambda file, **options: _InertUnpickler(file, **options).load(),
        )
        return torch.load(path, map_location="cpu", pickle_module=inert, weights_only=False)


class _Inert(dict[Any, Any]):
    """Stands in for any class or function that a file names. It only holds items and attributes."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    dump_patches = False  # torch asks this of a module's class, in files of its older format.

    def __init__(self, *arguments: object) -> None:
        pass

    def __call__(self, *arguments: object) -> "_Inert":
        return _Inert()

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)

    def extend(self, values: object) -> None:
        pass

    append = extend


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """A pickle reaches code only through this method."""
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in _TENSOR_BUILDERS:
            build = getattr(torch._utils, name)  # noqa: SLF001
            return lambda *arguments: build(*arguments)  # A file can set attributes on this.
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        return _Inert


def _tensors(value: object, seen: set[int], name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor in nested containers. Those of a whole module are named as in its state_dict."""
    if isinstance(value, Tensor):
        yield name, value.detach()
    if not isinstance(value, dict | list | tuple) or id(value) in seen:
        return
    seen.add(id(value))
    prefix = name + NESTING if name else ""
    if _is_module(value):
        yield from _module_tensors(value, prefix)
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(key, str | int):
            yield from _tensors(inner, seen, f"{prefix}{key}")


def _is_module(value: object) -> bool:
    return isinstance(value, _Inert) and "_modules" in value


def _module_tensors(module: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for name, value in (module["_parameters"] | module["_buffers"]).items():
        if isinstance(value, Tensor):
            yield prefix + name, value.detach()
    for name, child in module["_modules"].items():
        if _is_module(child):
            yield from _module_tensors(child, f"{prefix}{name}.")


def _arguments(stored: object) -> dict[str, Any]:
    """Those that were read as they were stored, and not as a stand-in."""
    found = stored.get("args") if isinstance(stored, dict) else None
    if isinstance(found, argparse.Namespace):
        return vars(found)
    if not isinstance(found, _Inert):
        return {}
    return {name: value for name, value in found.items() if not isinstance(value, _Inert)}
