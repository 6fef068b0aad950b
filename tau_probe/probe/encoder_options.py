"""The options that name a backbone and say how to run it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import TypedDict

import torch
from torch import nn

from tau_probe.backbones.preprocessing import Preprocessing, Resize
from tau_probe.core.files import PathLike
from tau_probe.core.zoo import aliases
from tau_probe.encode.encoder import CacheChoice
from tau_probe.runtime.settings import Runtime
from . import storage

BackboneLike = PathLike | nn.Module
_RUNNING_OPTIONS = {"device", "precision", "batch_size", "cache"}
PICTURE_OPTIONS = {"resize", "window", "bands"}  # They change no weights, so suit any backbone.


class LoadOptions(TypedDict, total=False):
    """Where a backbone's weights are, and how to run it.

    Attributes:
        backbone: A name, a probe's folder or an `nn.Module`. The default is `dinov2-small`.
        checkpoint: A file of your own weights for a named backbone. If it holds several networks,
            name one after the path, as in `last.ckpt::teacher`.
        device: `auto`, `cpu`, `cuda`, `cuda:1` or `mps`.
        precision: `auto`, `fp32`, `bf16` or `int8`.
        batch_size: Images a forward pass. The default suits the device and the image size.
        cache: True or a folder keeps features, and the fast graph, between calls. It is off by
            default, and nothing is then written.
    """

    backbone: BackboneLike | None
    checkpoint: PathLike | None
    device: str
    precision: str
    batch_size: int | None
    cache: CacheChoice


class EncoderOptions(LoadOptions, total=False):
    """`LoadOptions`, and how images become a new probe's features.

    Attributes:
        image_size: The input's side in pixels, if not the backbone's own.
        layer: The name of the sub-module whose output is the features, for a module. By default
            they are the input of its last linear layer if it ends in one, or else its output.
        preprocessing: How a picture becomes the input, for a module: a `Preprocessing`, or a
            torchvision transform that resizes, crops the centre and normalises.
        resize: `squash` (the default) and `pad` show the network the whole image; `crop`, only
            its centre. A `preprocessing` or a probe as the backbone keeps its own by default,
            and so does the model with `classifier="model"`.
        window: The values shown as black and white, in images of more than 8 bits. By default
            it is learned from the images.
        bands: The one or three bands to show, counted from 1.
    """

    image_size: int | None
    layer: str | None
    preprocessing: Preprocessing | Callable[..., object] | None
    resize: Resize | None
    window: tuple[float, float] | str | None
    bands: Sequence[int] | str | None


@dataclass(frozen=True)
class LoadSettings:
    """`LoadOptions` with their defaults."""

    backbone: BackboneLike | None = None
    checkpoint: PathLike | None = None
    device: str = "auto"
    precision: str = "auto"
    batch_size: int | None = None
    cache: CacheChoice = False

    @property
    def runtime(self) -> Runtime:
        return Runtime(self.device, self.precision, self.batch_size)

    def torch_device(self) -> torch.device:
        return self.runtime.torch_device()

    @property
    def probe_folder(self) -> str | None:
        """The folder that `backbone` names, if that holds a probe. An alias comes first."""
        if self.backbone is None or isinstance(self.backbone, nn.Module):
            return None
        name = os.fspath(self.backbone)
        return name if storage.is_probe(name) and name not in aliases() else None


@dataclass(frozen=True)
class EncoderSettings(LoadSettings):
    """`EncoderOptions` with their defaults."""

    image_size: int | None = None
    layer: str | None = None
    preprocessing: Preprocessing | Callable[..., object] | None = None
    resize: Resize | None = None
    window: tuple[float, float] | str | None = None
    bands: Sequence[int] | str | None = None

    def given(self) -> set[str]:
        """The options that were given and that change the features."""
        given = {each.name for each in fields(self) if getattr(self, each.name) is not None}
        return given - _RUNNING_OPTIONS
