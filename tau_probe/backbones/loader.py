"""From a name, a module or a stored spec to a Backbone."""

import copy
import importlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, brief, warn
from tau_probe.core.files import PathLike, file_hash
from tau_probe.core.zoo import aliases
from .adapters.module import PRE_LOGITS, ModuleNetwork
from .adapters.open_clip import OpenClipNetwork
from .adapters.timm import TimmNetwork
from .adapters.transformers import TransformersNetwork
from .backbone import Backbone
from .network import Network
from .origin import Origin
from .preprocessing import Preprocessing
from .spec import BackboneSpec

DEFAULT_BACKBONE = "dinov2-small"
_LIBRARIES = ("timm", "open_clip", "transformers", "encoder")
_building = threading.RLock()  # Saving and restoring the random state is not safe in threads.


def from_name(
    name: str, checkpoint: PathLike | None = None, image_size: int | None = None
) -> Backbone:
    name = aliases().get(name, {}).get("backbone", name)
    library, _, rest = name.partition(":")
    if library not in _LIBRARIES:
        library, rest = "timm", name
    # A probe must find a local folder again from any working directory.
    if rest.startswith("local-dir:") or (library == "transformers" and os.path.isdir(rest)):
        rest = "local-dir:" + os.path.abspath(rest.removeprefix("local-dir:"))
    path = None if checkpoint is None else os.path.abspath(checkpoint)
    return _load(library, Origin(rest, path, image_size))


def from_module(
    module: nn.Module,
    image_size: int | None = None,
    layer: str | None = None,
    preprocessing: Preprocessing | None = None,
) -> Backbone:
    """The module is copied, so the caller's own stays as it is and may go on training."""
    with _isolated(type(module).__name__):
        network = adapt(copy.deepcopy(module), layer)
        if preprocessing is None:
            preprocessing = adapt(module, None).preprocessing(image_size)
        else:
            preprocessing = preprocessing.at(image_size)
        backbone = Backbone(network, "", preprocessing, image_size=image_size, layer=layer)
    if layer is None and isinstance(network, ModuleNetwork) and network.head is not None:
        warn(
            f"The module ends in the linear layer {network.head!r}, so its logits serve as "
            f"features, and they make poor ones. Fit with layer={PRE_LOGITS!r} to use that "
            f"layer's input, or with layer={network.head!r} if it gives an embedding."
        )
    return backbone


def adapt(module: nn.Module, layer: str | None) -> Network:
    """Wrap a live module, without copying it, in its library's adapter."""
    if layer in (None, PRE_LOGITS):
        if hasattr(module, "forward_head") and hasattr(module, "pretrained_cfg"):
            return TimmNetwork(module)
        if hasattr(module, "encode_image") and hasattr(module, "visual"):
            return OpenClipNetwork(module)
        if hasattr(module, "base_model_prefix") and hasattr(module, "config"):
            return TransformersNetwork(module)
    return ModuleNetwork(module, layer)


def from_spec(spec: BackboneSpec, bundle: Path | None = None) -> Backbone:
    """Rebuild the backbone that a spec describes. The caller checks that it is the same one."""
    if bundle is not None:
        origin = Origin(f"local-dir:{bundle}", None, spec.image_size, stored=True)
        return _load(spec.library, origin, spec.preprocessing)
    if not spec.name or spec.library not in _LIBRARIES:
        raise TauProbeError(
            "This probe was fitted on a module passed from Python. Load it with "
            "Probe.load(path, backbone=module)."
        )
    if spec.checkpoint and _checkpoint_hash(spec.checkpoint) != spec.checkpoint_hash:
        raise TauProbeError(
            f"{spec.checkpoint} has changed: it holds other weights than the probe was fitted on."
        )
    origin = Origin(spec.name, spec.checkpoint, spec.image_size, spec.revision, stored=True)
    if spec.revision:
        with suppress(TauProbeError):  # A mirror may lack the commit, yet hold the same weights.
            return _load(spec.library, origin, spec.preprocessing)
    origin = replace(origin, revision=None)
    backbone = _load(spec.library, origin, spec.preprocessing)
    if spec.checkpoint and backbone.spec.weights != spec.weights:
        # Some stored probes were fitted on a checkpoint's own weights, not its moving average.
        return _load(spec.library, replace(origin, averaged=False), spec.preprocessing)
    return backbone


def _load(library: str, origin: Origin, preprocessing: Preprocessing | None = None) -> Backbone:
    digest = None if origin.checkpoint is None else _checkpoint_hash(origin.checkpoint)
    folder = origin.name.removeprefix("local-dir:")
    if folder != origin.name and not os.path.isdir(folder):
        raise TauProbeError(f"The backbone's folder {folder} is missing.")
    with _isolated(origin.name):
        adapter = "trained" if library == "encoder" else library
        module = importlib.import_module(f".adapters.{adapter}", __package__)
        network, name, revision = module.load(origin)
        return Backbone(
            network,
            name,
            preprocessing or network.preprocessing(origin.image_size),
            image_size=origin.image_size,
            checkpoint=origin.checkpoint,
            checkpoint_hash=digest,
            revision=revision,
        )


def _checkpoint_hash(path: str) -> str:
    if not os.path.isfile(path):
        raise TauProbeError(
            f"The checkpoint {path} is missing. Say where it is with {argument('checkpoint')}."
        )
    return file_hash(path)


@contextmanager
def _isolated(name: str) -> Iterator[None]:
    """Build a model without moving the caller's random state. Turn failures into our error."""
    try:
        with _building, torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            yield
    except TauProbeError:
        raise
    except Exception as error:  # Three libraries and the hub, each with its own error types.
        downloading = isinstance(error, OSError) or "download" in str(error).lower()
        hint = " Check the name, and that the model hub can be reached." if downloading else ""
        if "gated" in f"{error} {error.__cause__}".lower():
            hint = " It is gated: accept its terms on its hub page, then run `hf auth login`."
        raise TauProbeError(f"Cannot load the backbone {name}: {brief(error)}{hint}") from error
