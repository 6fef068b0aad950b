"""Finding a model among a checkpoint's tensors, and loading it with no key left unmatched."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, some, warn
from .backbone import weights_hash
from .checkpoint_file import CHOICE, NESTING, State, WeightsFile

# What trainers keep in the same state_dict as a network, and that changes none of its outputs.
_TRAINING_STATE = re.compile(r"loss|criterion|metric|(^|_)acc|^n_averaged$")
_MOMENTUM_COPY = re.compile(r"momentum|encoder_k")
_TIMM_AVERAGE = "state_dict_ema"  # timm loads this one first too
_HEAD_NAME = re.compile(r"(^|[./])(fc|head|classifier|linear)[./]")


class _Found(NamedTuple):
    """Tensors that share a prefix with the model's first key."""

    name: str
    state: State  # with the prefix cut
    beside: State  # the other tensors of the module or container that holds them


def load_checkpoint(
    model: nn.Module,
    checkpoint: WeightsFile,
    *,
    weights: str | None = None,
    head: str | None = None,
    adapt: Callable[[State], None] | None = None,
) -> None:
    """Fill `model` from the part of the checkpoint that holds it.

    Args:
        model: The architecture.
        checkpoint: If several networks in it fit, it must say which.
        weights: The hash that a stored probe needs, which settles that choice.
        head: The name of the model's classifier, which the checkpoint may nest or keep apart.
        adapt: Reshapes the model's classifier to suit a state.
    """
    found = _networks(checkpoint, model)
    width = _input_width(model, head)

    def with_head(network: _Found) -> State:
        return _with_head(network, head, width) if head else network.state

    def fill(state: State) -> str:
        """Load the state if it fits. Otherwise say why not."""
        if adapt is not None:
            adapt(state)
        problems = _problems(model, state)
        if not problems:
            model.load_state_dict(model.state_dict() | state)
        return problems

    if weights is not None:
        for network in found:
            # Some stored probes were fitted without a head that lay beside the network.
            for state in (with_head(network), network.state):
                if not fill(state) and weights_hash(model) == weights:
                    return
    problems = [fill(with_head(each)) for each in found]
    fitting = [each for each, problem in zip(found, problems, strict=True) if not problem]
    if not fitting:
        raise TauProbeError(f"{checkpoint.path} does not fit this backbone. Keys {problems[0]}.")
    fill(with_head(_chosen(_distinct(fitting), checkpoint)))


def _problems(model: nn.Module, state: State) -> str:
    expected = model.state_dict()
    optional = "num_batches_tracked"
    problems = {
        "missing": [k for k in expected if k not in state and not k.endswith(optional)],
        "unexpected": [k for k in state if k not in expected],
        "of another shape": [
            k for k in state if k in expected and state[k].shape != expected[k].shape
        ],
    }
    return "; ".join(f"{kind}: {some(keys)}" for kind, keys in problems.items() if keys)


def _networks(checkpoint: WeightsFile, model: nn.Module) -> list[_Found]:
    """Each place where the model may be, with the one that matches most of its keys first."""
    state, expected = checkpoint.state, list(model.state_dict())
    children = [name for name, _ in model.named_children()]
    # lightly wraps a ResNet's children in nn.Sequential, which numbers them.
    child, dot, rest = expected[0].partition(".")
    numbered = f"{children.index(child)}{dot}{rest}" if child in children else expected[0]
    prefixes = {
        key.removesuffix(first)
        for key in state
        for first in (expected[0], numbered)
        if key == first or key.endswith((f".{first}", NESTING + first))
    }

    def under(prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
        for key, value in state.items():
            if not key.startswith(prefix) or NESTING in key.removeprefix(prefix):
                continue
            child, dot, rest = key.removeprefix(prefix).partition(".")
            if child.isdigit() and child not in children and int(child) < len(children):
                child = children[int(child)]
            is_own_copy = f"{prefix}{child}." in prefixes  # as in `self.ema = deepcopy(self)`
            if child in children or not (is_own_copy or _TRAINING_STATE.search(child)):
                yield child + dot + rest, value

    def beside(prefix: str) -> State:
        parent = re.sub(r"[^./]+[./]$", "", prefix)
        return {
            key.removeprefix(parent): value
            for key, value in state.items()
            if key.startswith(parent) and not key.startswith(prefix)
        }

    found = [
        _Found(prefix.replace(NESTING, ".").strip("."), dict(under(prefix)), beside(prefix))
        for prefix in sorted(prefixes or {""})
    ]
    found.sort(key=lambda each: -len(each.state.keys() & set(expected)))
    return _named(found, checkpoint) if checkpoint.choice else found


def _named(found: list[_Found], checkpoint: WeightsFile) -> list[_Found]:
    """Those that the user's choice names, in full or by some of its parts."""
    named = [each for each in found if _title(each) == checkpoint.choice]
    named = named or [each for each in found if f".{checkpoint.choice}." in f".{each.name}."]
    if not named:
        raise TauProbeError(
            f"{checkpoint.path} has no network {checkpoint.choice!r} for this backbone. It has: "
            f"{', '.join(map(_title, found))}."
        )
    return named


def _title(network: _Found) -> str:
    return network.name or "root"


def _distinct(networks: list[_Found]) -> list[_Found]:
    """One name for each set of weights: a module may be stored under two."""

    def same(one: State, other: State) -> bool:
        return all(torch.equal(one[key], other[key]) for key in one.keys() & other.keys())

    kept: list[_Found] = []
    for network in networks:
        if not any(same(network.state, each.state) for each in kept):
            kept.append(network)
    return kept


def _chosen(networks: list[_Found], checkpoint: WeightsFile) -> _Found:
    """The only one, or the one that the tool which wrote the file would itself use."""
    if len(networks) == 1:
        return networks[0]
    usual = [each for each in networks if each.name.partition(".")[0] == _TIMM_AVERAGE]
    usual = usual or [each for each in networks if not _MOMENTUM_COPY.search(each.name)]
    other = next(each for each in reversed(networks) if each is not (usual or networks)[0])
    holds = (
        f"{checkpoint.path} holds {len(networks)} networks that fit this backbone: "
        f"{', '.join(map(_title, networks))}."
    )
    example = argument("checkpoint", f"{checkpoint.path}{CHOICE}{_title(other)}")
    if len(usual) != 1:
        raise TauProbeError(f"{holds} Name one after the path, as in {example}.")
    warn(f"{holds} {_title(usual[0])} is used. To choose, name one after the path: {example}.")
    return usual[0]


def _input_width(model: nn.Module, head: str | None) -> int | None:
    weight = model.state_dict().get(f"{head}.weight")
    return getattr(model, "num_features", None) if weight is None else weight.shape[1]


def _with_head(network: _Found, head: str, width: int | None) -> State:
    """The state, with a lone linear layer that is nested in `head`, or beside it, as `head`.

    Any other head is left out: a checkpoint does not say what runs between its layers.
    """
    state = network.state
    nested = {key: value for key, value in state.items() if key.startswith(f"{head}.")}
    if f"{head}.weight" in nested:
        return state
    trunk = {key: value for key, value in state.items() if key not in nested}
    source = nested or network.beside
    readers = [key for key, value in source.items() if nested or width in value.shape[:2]]
    layers = {key.rpartition(".")[0] for key in readers}
    if len(layers) != 1:
        return trunk
    layer = layers.pop()
    weight = source.get(f"{layer}.weight")
    if weight is None or weight.shape[1:] != (width,):
        return trunk
    if not nested and not _is_whole_head(layer, source):
        return trunk
    bias = source.get(f"{layer}.bias", torch.zeros(len(weight)))
    return trunk | {f"{head}.weight": weight, f"{head}.bias": bias}


def _is_whole_head(layer: str, beside: State) -> bool:
    """Whether it is named as a classifier, and no other layer shares that name."""
    name = _HEAD_NAME.match(f"{layer}.")
    if name is None:
        return False
    return all(key.startswith(f"{layer}.") for key in beside if key.startswith(name[0]))
