"""What each library's adapter provides, and the helpers that they share."""

import copy
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from tau_probe.core.errors import TauProbeError, brief
from .depths import Depth, DepthPlan, join_layers, join_patches
from .preprocessing import Preprocessing

Size = tuple[int, int]  # height, width
Wanted = Collection[str] | None
Indices = Sequence[int] | None  # of depths; None for all of them
Module = TypeVar("Module", bound=nn.Module)


class ForwardResult(NamedTuple):
    own: Any  # what the model itself returns
    outputs: dict[str, Tensor]
    depths: Sequence[Depth] = ()


class Network(nn.Module):
    """Wraps a library's model. `forward` takes normalised [N, C, H, W] pixels.

    It returns the model's own output, and ours by name: `features`, and where the model has
    them, `logits`, `layers`, `stages` and `patches`. The last three are computed only if they are
    `wanted`, which by default is all but `patches`. When `patches` alone are wanted, the model
    stops early and nothing else is returned.

    `stages` is one block, three quarters of the way up, pooled. The built-in scorers read it only
    where there is no `layers`.
    """

    library: str
    takes_channels_last = True  # the faster layout, which a `view` in a user's module may refuse

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model
        self.plan = DepthPlan()
        self.stage: str | None = None  # the sub-module of `model` that gives `stages`
        self.logits_layer: str | None = None  # the one that gives `logits`, if more follows it

    def run(self, pixels: Tensor, indices: Indices) -> ForwardResult:
        """One pass through the model, keeping the depths at `indices`."""
        raise NotImplementedError

    def own_output(self, pixels: Tensor) -> Any:
        """What the model itself returns. It needs no survey."""
        return self.run(pixels, ()).own

    def run_until(self, pixels: Tensor, indices: Sequence[int]) -> Sequence[Depth]:
        """Those depths alone. An adapter that can skip the rest of its model does."""
        return self.run(pixels, indices).depths

    def pool_stage(self, output: Any) -> Tensor:
        """What the sub-module `stage` returned, as float32 [N, C]."""
        return pool(output)

    def _run_tapped(self, pixels: Tensor, indices: Indices, *, stages: bool) -> ForwardResult:
        with (
            tapped(self.model, self.stage if stages else None) as staged,
            tapped(self.model, self.logits_layer) as logits,
        ):
            result = self.run(pixels, indices)
        if staged:
            result.outputs["stages"] = self.pool_stage(staged[0])
        if logits:
            result.outputs["logits"] = torch.atleast_2d(logits[-1]).flatten(1).float()
        return result

    @torch.no_grad()
    def survey(self, pixels: Tensor) -> dict[str, Tensor]:
        """Find which outputs the model can give, and return them for `pixels`.

        `layers` and `patches` need the model's intermediate depths. A family that does not expose
        them, or whose features change when it does, gets neither.
        """
        self.plan = DepthPlan()
        outputs = self._run_tapped(pixels, (), stages=True).outputs
        with suppress(Exception):  # Each family fails in its own way.
            _, again, depths = self.run(pixels, None)
            if depths and torch.allclose(again["features"], outputs["features"], 1e-3, 1e-5):
                plan = DepthPlan.of(depths, pixels.shape[2:])
                kept = [depths[index] for index in plan.layers]
                outputs["layers"] = join_layers(kept, pyramid=plan.pyramid)
                self.plan = plan
        return outputs

    def adopt_survey(self, other: Self) -> None:
        """Use what `survey` found on `other`, a copy of this model."""
        self.plan, self.logits_layer = other.plan, other.logits_layer

    def forward(self, pixels: Tensor, wanted: Wanted = None) -> tuple[Any, dict[str, Tensor]]:
        layers = self.plan.layers if wanted is None or "layers" in wanted else ()
        patches = self.patch_depths() if wanted and "patches" in wanted else ()
        if set(wanted or ()) == {"patches"}:
            return None, {"patches": join_patches(self.run_until(pixels, patches))}
        indices = sorted({*layers, *patches})
        stages = wanted is None or "stages" in wanted
        own, outputs, depths = self._run_tapped(pixels, indices, stages=stages)
        if layers:
            kept = [depths[indices.index(i)] for i in layers]
            outputs["layers"] = join_layers(kept, pyramid=self.plan.pyramid)
        if patches:
            outputs["patches"] = join_patches([depths[indices.index(i)] for i in patches])
        return own, outputs

    def patch_depths(self) -> tuple[int, ...]:
        if not self.plan.patches:
            raise TauProbeError(
                "This backbone gives no grid of patch features. Use a ViT or a CNN, such as "
                "dinov2-small or resnet50."
            )
        return self.plan.patches

    def at(self, size: Size) -> "Network":
        """This network, or a copy of it whose position embeddings suit inputs of `size`."""
        return self

    def preprocessing(self, image_size: int | None) -> Preprocessing:
        """How the model's library prepares an image for it."""
        return Preprocessing().at(image_size)

    def image_parameters(self) -> Iterator[Tensor]:
        """The weights that an image passes through."""
        return self.parameters()

    def class_names(self) -> list[str] | None:
        """What each column of `logits` stands for, if the model's configuration says."""
        return None

    def tune(self) -> None:
        """Speed up a copy whose weights, precision and device will not change again."""

    def set_precision(self, dtype: torch.dtype) -> None:
        self.to(dtype)

    def save(self, folder: Path) -> None:
        """Write JSON and safetensors that this library's loader reads as `local-dir:`."""
        try:
            self.write(folder)
        except (TauProbeError, OSError):
            raise
        except Exception as error:  # Three libraries, each with its own error types.
            raise TauProbeError(
                f"{self.library} cannot store this model, so it cannot be bundled: {brief(error)}"
            ) from error

    def write(self, folder: Path) -> None:
        raise TauProbeError(
            "A module passed from Python cannot be bundled, as a probe stores no code. Pass it "
            "to Probe.load(..., backbone=module)."
        )

    def encode_text(self, texts: list[str]) -> tuple[Tensor, float]:
        """Embed texts in the space of `features`; also give the model's own logit scale."""
        raise TauProbeError(
            "Class names alone need an open_clip backbone, such as open_clip:ViT-B-32.openai."
        )


def copy_sharing_weights(module: Module) -> Module:
    """A copy whose structure can be changed, and which shares the weights."""
    attributes = (value for part in module.modules() for value in vars(part).values())
    unregistered = [value for value in attributes if isinstance(value, Tensor)]
    shared = (*module.parameters(), *module.buffers(), *unregistered)
    return copy.deepcopy(module, {id(tensor): tensor for tensor in shared})


def main_output(own: Any) -> Tensor | None:
    """The tensor that a model returns: alone, first of several, or by the name `logits`."""
    values = own.get("logits") if isinstance(own, dict) else own
    values = values[0] if isinstance(values, tuple | list) else values
    return values if isinstance(values, Tensor) else None


def real_names(names: Sequence[object] | None, count: int) -> list[str] | None:
    """None for placeholders such as LABEL_0, and for a list that does not fit the head.

    One logit stands for two classes, so its one name does not fit.
    """
    texts = [str(name) for name in names or ()]
    placeholders = all(text == f"LABEL_{index}" for index, text in enumerate(texts))
    return texts if len(texts) == count > 1 and not placeholders else None


def stage_index(count: int) -> int:
    """The block three quarters of the way up, but never the last."""
    return min(count - 2, round(0.75 * count) - 1)


def find_stack(model: nn.Module) -> tuple[str, int] | None:
    """The name and length of the model's main stack of blocks, which is its heaviest ModuleList."""
    stacks = [
        (sum(p.numel() for p in module.parameters()), name, len(module))
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) > 1
    ]
    return max(stacks)[1:] if stacks else None


def find_stage(model: nn.Module) -> str | None:
    """The name of the block in the model's main stack that gives `stages`."""
    stack = find_stack(model)
    if stack is None:
        return None
    name, length = stack
    return f"{name}.{stage_index(length)}"


@contextmanager
def tapped(model: nn.Module, name: str | None, *, inputs: bool = False) -> Iterator[list[Any]]:
    """Collect the named sub-module's outputs, or with `inputs` its inputs, during the block.

    Only this thread's calls count, as a service runs one model from many threads.
    """
    seen: list[Any] = []
    thread = threading.get_ident()

    def keep(module: nn.Module, given: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            seen.append(given if inputs else output)

    if name is None:
        yield seen
        return
    with model.get_submodule(name).register_forward_hook(keep):
        yield seen


def pool(output: Any, *, channels_last: bool = False) -> Tensor:
    """Average a feature map [N, C, H, W] or tokens [N, L, C] to float32 [N, C]."""
    values = output[0] if isinstance(output, tuple | list) else output
    if not isinstance(values, Tensor):
        raise TauProbeError(
            f"The module returns a {type(output).__name__}, not a tensor. Name the layer that "
            "gives features with `layer=`."
        )
    if values.ndim == 4:
        values = values.mean((1, 2) if channels_last else (2, 3))
    elif values.ndim == 3:
        values = values.mean(1)
    return values.float()
