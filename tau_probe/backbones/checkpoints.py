"""Loading a user's weights, as training frameworks save them, with no key left unmatched."""

import argparse
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from tau_probe.core.errors import TauProbeError, some

State = dict[str, Tensor]

# The keys under which training frameworks nest a model's weights.
_CONTAINERS = ("state_dict", "model_state_dict", "model", "module", "net")
_AVERAGED_CONTAINERS = ("state_dict_ema", "model_ema")  # timm loads these first too
_AVERAGED_COPY = re.compile(r"momentum|teacher|target|encoder_k|(^|[._])ema[._]")


class WeightsFile(NamedTuple):
    """What was read from a user's checkpoint."""

    path: str
    state: State
    arguments: dict[str, Any]  # of the training script, if it stored its argparse namespace


def load_checkpoint(
    model: nn.Module, checkpoint: WeightsFile, adapt: Callable[[State], None] | None = None
) -> None:
    """Fill `model` from the part of the checkpoint that holds it.

    Siblings of that part, such as a projection head or a momentum copy, are left out. `adapt`
    may first reshape the model's classifier to suit the weights.
    """
    path, state = checkpoint.path, _find_model(checkpoint.state, model)
    if adapt is not None:
        adapt(state)
    expected = model.state_dict()
    optional = "num_batches_tracked"
    problems = {
        "missing": [k for k in expected if k not in state and not k.endswith(optional)],
        "unexpected": [k for k in state if k not in expected],
        "of another shape": [
            k for k in state if k in expected and state[k].shape != expected[k].shape
        ],
    }
    if found := [f"{kind}: {some(keys)}" for kind, keys in problems.items() if keys]:
        raise TauProbeError(f"{path} does not fit this backbone. Keys {'; '.join(found)}.")
    model.load_state_dict(expected | state)


def read_checkpoint(path: str, *, averaged: bool) -> WeightsFile:
    """With `averaged`, take the moving average of the weights if the file holds one."""
    containers = _AVERAGED_CONTAINERS + _CONTAINERS if averaged else _CONTAINERS
    try:
        if path.endswith(".safetensors"):
            return WeightsFile(path, load_file(path), {})
        # weights_only admits tensors and plain containers, and runs nothing from the file.
        with torch.serialization.safe_globals([argparse.Namespace]):
            stored = torch.load(path, map_location="cpu", weights_only=True)
        arguments = stored.get("args")
        while inner := next((k for k in containers if isinstance(stored.get(k), dict)), None):
            stored = stored[inner]
    except Exception as error:
        raise TauProbeError(
            f"{path} is damaged, or holds Python objects besides weights, which are never "
            "loaded. Save the model's state_dict alone, or as safetensors."
        ) from error
    state = {str(key): value for key, value in stored.items() if isinstance(value, Tensor)}
    return WeightsFile(
        path, state, vars(arguments) if type(arguments) is argparse.Namespace else {}
    )


def _find_model(state: State, model: nn.Module) -> State:
    """The weights under the prefix that matches most of the model's keys, with the prefix cut."""
    expected = list(model.state_dict())
    children = [name for name, _ in model.named_children()]
    # lightly wraps a ResNet's children in nn.Sequential, which numbers them.
    child, dot, rest = expected[0].partition(".")
    numbered = f"{children.index(child)}{dot}{rest}" if child in children else expected[0]
    prefixes = {
        key.removesuffix(first)
        for key in state
        for first in (expected[0], numbered)
        if key == first or key.endswith(f".{first}")
    }

    def under(prefix: str) -> State:
        part = {}
        for key, value in state.items():
            if key.startswith(prefix):
                child, dot, rest = key.removeprefix(prefix).partition(".")
                if child.isdigit() and child not in children and int(child) < len(children):
                    child = children[int(child)]
                part[child + dot + rest] = value
        return part

    def rank(prefix: str) -> tuple[int, bool]:
        """A momentum copy matches as many keys as the model does, so it loses the tie."""
        return len(under(prefix).keys() & set(expected)), not _AVERAGED_COPY.search(prefix)

    return under(max(sorted(prefixes), key=rank, default=""))
