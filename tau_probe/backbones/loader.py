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
from torch import Tensor, nn

from tau_probe.core.errors import TauProbeError, brief
from tau_probe.core.files import PathLike, file_hash
from tau_probe.core.zoo import aliases
from .adapters.module import PRE_LOGITS, ModuleNetwork
from .adapters.open_clip import OpenClipNetwork
from .adapters.timm import TimmNetwork
from .adapters.transformers import TransformersNetwork
from .backbone import Backbone, test_pattern
from .checkpoint_file import file_and_choice
from .heads import find_head
from .library_logs import root_logger_spared
from .network import Network, main_output
from .origin import Origin
from .preprocessing import Preprocessing
from .spec import BackboneSpec

DEFAULT_BACKBONE = "dinov2-small"
_LIBRARIES = ("timm", "open_clip", "transformers", "encoder")
_building = threading.RLock()  # Saving and restoring the random state is not safe in threads.


def from_name(
    name: str,
    checkpoint: PathLike | None = None,
    image_size: int | None = None,
    weights: str | None = None,
) -> Backbone:
    """`weights` is a stored probe's hash, which says which network of the checkpoint it took."""
    name = aliases().get(name, {}).get("backbone", name)
    library, _, rest = name.partition(":")
    if library not in _LIBRARIES:
        library, rest = "timm", name
    # A probe must find a local folder again from any working directory.
    if rest.startswith("local-dir:") or (library == "transformers" and os.path.isdir(rest)):
        rest = "local-dir:" + os.path.abspath(rest.removeprefix("local-dir:"))
    path = None if checkpoint is None else os.path.abspath(checkpoint)
    return _load(library, Origin(rest, path, image_size, weights=weights))


def from_module(
    module: nn.Module,
    image_size: int | None = None,
    layer: str | None = None,
    preprocessing: Preprocessing | None = None,
) -> Backbone:
    """The module is copied, so the caller's own stays as it is and may go on training.

    A classifier's features are the input of its head, unless `layer` names others.
    """
    with _isolated(type(module).__name__):
        model = copy.deepcopy(module).to("cpu", torch.float32).eval()
        network = adapt(model, layer)
        if preprocessing is None:
            preprocessing = adapt(module, None).preprocessing(image_size)
        else:
            preprocessing = preprocessing.at(image_size)
        preprocessing = _with_channels_of(network, preprocessing)
        if head := find_head(network, _examples(preprocessing)):
            if layer is None and isinstance(network, ModuleNetwork):
                layer = PRE_LOGITS
                network = adapt(model, layer)
            network.logits_layer = None if head.is_output else head.name
        return Backbone(network, "", preprocessing, image_size=image_size, layer=layer)


def from_stored_module(module: nn.Module, spec: BackboneSpec) -> Backbone:
    """A copy of the module, read as `spec` says. The caller checks that it is the same one."""
    with _isolated(type(module).__name__):
        network = adapt(copy.deepcopy(module), spec.layer)
        network.logits_layer = spec.logits_layer
        return Backbone(network, "", spec.preprocessing, layer=spec.layer)


def _examples(preprocessing: Preprocessing) -> Tensor:
    """Two images, as the network takes them."""
    planes = test_pattern(preprocessing).permute(0, 3, 1, 2).contiguous() / 255
    return preprocessing.normalised(torch.cat([planes, 1 - planes]))


def _with_channels_of(network: Network, preprocessing: Preprocessing) -> Preprocessing:
    """In grey, if the network runs on one channel and not on three."""
    grey = replace(preprocessing, channels="grey")
    for settings in (preprocessing, grey):
        examples = _examples(settings)
        with suppress(Exception), torch.no_grad():  # If neither runs, the survey says why.
            own = main_output(network.own_output(examples))
            # `view(-1, 784)` runs on three channels, but takes each for an image.
            if own is None or len(own) == len(examples):
                return settings
    return preprocessing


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
    origin = Origin(
        spec.name,
        spec.checkpoint,
        spec.image_size,
        spec.revision,
        stored=True,
        weights=spec.weights,
    )
    if spec.revision:
        with suppress(TauProbeError):  # A mirror may lack the commit, yet hold the same weights.
            return _load(spec.library, origin, spec.preprocessing)
    return _load(spec.library, replace(origin, revision=None), spec.preprocessing)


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


def _checkpoint_hash(checkpoint: str) -> str:
    return file_hash(file_and_choice(checkpoint)[0])


@contextmanager
def _isolated(name: str) -> Iterator[None]:
    """Build a model without moving the caller's random state. Turn failures into our error."""
    try:
        with (
            _building,
            root_logger_spared(),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
        ):
            yield
    except TauProbeError:
        raise
    except Exception as error:  # Three libraries and the hub, each with its own error types.
        downloading = isinstance(error, OSError) or "download" in str(error).lower()
        hint = " Check the name, and that the model hub can be reached." if downloading else ""
        if "gated" in f"{error} {error.__cause__}".lower():
            hint = " It is gated: accept its terms on its hub page, then run `hf auth login`."
        raise TauProbeError(f"Cannot load the backbone {name}: {brief(error)}{hint}") from error
