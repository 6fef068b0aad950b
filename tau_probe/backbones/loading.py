"""From a name, a module or a stored spec to a Backbone."""

import copy
import importlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from tau_probe.core.catalogue import aliases
from tau_probe.core.errors import TauProbeError, brief, warn
from tau_probe.core.files import PathLike, file_hash
from .backbone import Backbone
from .from_module import PRE_LOGITS, ModuleNetwork
from .from_open_clip import OpenClipNetwork
from .from_timm import TimmNetwork
from .from_transformers import TransformersNetwork
from .network import Network
from .preprocessing import Preprocessing
from .spec import BackboneSpec

DEFAULT_BACKBONE = "dinov2-small"
_LIBRARIES = ("timm", "open_clip", "transformers", "encoder")
_building = threading.RLock()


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
    return _load(library, rest, checkpoint, image_size)


def from_module(
    module: nn.Module,
    image_size: int | None = None,
    layer: str | None = None,
    preprocessing: Preprocessing | None = None,
) -> Backbone:
    """The module is copied, so the caller's own stays as it is and may go on training."""
    with _isolated(type(module).__name__):
        network = adapt(copy.deepcopy(module), layer)
        if preprocessing is not None:
            preprocessing = preprocessing.at(image_size)
        elif (library := adapt(module, None).library) != "module":
            preprocessing = _adapter(library).preprocessing_of(module, image_size)
        else:
            preprocessing = Preprocessing().at(image_size)
        backbone = Backbone(network, "", preprocessing, image_size=image_size, layer=layer)
    if layer is None and isinstance(network, ModuleNetwork) and network.head is not None:
        warn(
            f"The module ends in the linear layer {network.head!r}, so its logits serve as "
            f"features, which hides what its classes do not need. Fit with layer={PRE_LOGITS!r} "
            f"to use that layer's input, or with layer={network.head!r} if it gives an embedding."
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
        name = f"local-dir:{bundle}"
        return _load(spec.library, name, None, spec.image_size, spec.preprocessing)
    if not spec.name or spec.library not in _LIBRARIES:
        raise TauProbeError(
            "This probe was fitted on a module passed from Python. Load it with "
            "Probe.load(path, backbone=module)."
        )
    if spec.checkpoint and _checkpoint_hash(spec.checkpoint) != spec.checkpoint_hash:
        raise TauProbeError(
            f"{spec.checkpoint} has changed: it holds other weights than the probe was fitted on."
        )
    return _load(spec.library, spec.name, spec.checkpoint, spec.image_size, spec.preprocessing)


def _load(
    library: str,
    name: str,
    checkpoint: PathLike | None,
    image_size: int | None,
    preprocessing: Preprocessing | None = None,
) -> Backbone:
    path = None if checkpoint is None else os.path.abspath(checkpoint)
    digest = None if path is None else _checkpoint_hash(path)
    if name.startswith("local-dir:") and not os.path.isdir(name.removeprefix("local-dir:")):
        raise TauProbeError(f"The backbone's folder {name.removeprefix('local-dir:')} is missing.")
    with _isolated(name):
        network, resolved, own = _adapter(library).load(name, path, image_size)
        return Backbone(
            network,
            resolved,
            preprocessing or own,
            image_size=image_size,
            checkpoint=path,
            checkpoint_hash=digest,
        )


def _adapter(library: str) -> ModuleType:
    return importlib.import_module(f".from_{library}", __package__)


def _checkpoint_hash(path: str) -> str:
    if not os.path.isfile(path):
        raise TauProbeError(f"The checkpoint {path} is missing. Say where it is with --checkpoint.")
    return file_hash(path)


@contextmanager
def _isolated(name: str) -> Iterator[None]:
    """Keep a model's random initialisation from the caller's generator, and name its failures."""
    try:
        with _building, torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            yield
    except TauProbeError:
        raise
    except Exception as error:  # Three libraries and the hub, each with its own error types.
        downloading = isinstance(error, OSError) or "download" in str(error).lower()
        hint = " Check the name, and that the model hub can be reached." if downloading else ""
        raise TauProbeError(f"Cannot load the backbone {name}: {brief(error)}{hint}") from error
