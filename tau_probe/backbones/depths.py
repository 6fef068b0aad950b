"""A network's inner depths, and the outputs `layers` and `patches` that are made from them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# Fractions of a plain transformer's blocks. Stored probes depend on them.
_LAYER_DEPTHS = (4 / 12, 8 / 12, 1)
_PATCH_DEPTHS = (3 / 12, 7 / 12, 10 / 12)


class Depth(NamedTuple):
    """The output of one block or stage."""

    grid: Tensor  # [N, h, w, C]
    token: Tensor | None = None  # the class token, [N, C]

    @classmethod
    def of_map(cls, values: Tensor, prefix: Tensor | None = None) -> "Depth":
        """From [N, C, h, w], and the [N, count, C] tokens that came before the patches."""
        token = None if prefix is None or prefix.shape[1] == 0 else prefix[:, 0]
        return cls(values.permute(0, 2, 3, 1), token)

    @classmethod
    def of_tokens(cls, tokens: Tensor, size: Sequence[int], patch: int | None = None) -> "Depth":
        """From [N, L, C], whose last tokens are the patches of an image of `size`."""
        rows, columns = grid_shape(tokens.shape[1], size, patch)
        extra = tokens.shape[1] - rows * columns
        return cls(tokens[:, extra:].unflatten(1, (rows, columns)), tokens[:, 0] if extra else None)


def grid_shape(count: int, size: Sequence[int], patch: int | None) -> tuple[int, int]:
    """The finest grid over the image that `count` tokens can fill."""
    height, width = size

    def patch_sizes() -> Iterator[int]:
        if patch:
            yield patch
        # The search is reached only if that fails, as it would fix an exported graph's input size.
        yield from (side for side in range(1, min(size) + 1) if height % side == width % side == 0)

    for side in patch_sizes():
        cells = (height // side) * (width // side)
        if count / 2 < cells <= count:
            return height // side, width // side
    raise ValueError(f"{count} tokens form no grid over {height} x {width} pixels.")


@dataclass(frozen=True)
class DepthPlan:
    """Which depths make each output. Empty for a network that exposes none."""

    layers: tuple[int, ...] = ()
    patches: tuple[int, ...] = ()
    pyramid: bool = False  # its grids shrink with depth, as a CNN's do
    multiple: int = 1  # pixels across a cell of the coarsest grid

    @classmethod
    def of(cls, depths: Sequence[Depth], size: Sequence[int]) -> "DepthPlan":
        last_at_resolution = {depth.grid.shape[1:3]: i for i, depth in enumerate(depths)}
        stage_ends = sorted(last_at_resolution.values())
        pyramid = len(stage_ends) > 1
        if pyramid:
            layers, patches = stage_ends[:-1], stage_ends[-3:-1]
        else:
            layers = _blocks_at(_LAYER_DEPTHS, len(depths))
            patches = _blocks_at(_PATCH_DEPTHS, len(depths))
        stride = size[0] / depths[-1].grid.shape[1]
        # Padded convolutions round a map's side up, and patch embeddings round it down.
        multiple = 2 ** round(math.log2(stride)) if pyramid else int(stride)
        return cls(tuple(layers), tuple(patches), pyramid, max(1, multiple))


def _blocks_at(fractions: Sequence[float], count: int) -> list[int]:
    return sorted({max(0, round(fraction * count) - 1) for fraction in fractions})


def join_layers(depths: Sequence[Depth], *, pyramid: bool) -> Tensor:
    """Float32 [N, W]: each depth's class token, if any, then its mean patch, at unit length.

    What `features` already holds is left out: a pyramid's last stage, or the last class token.
    """
    if not pyramid:
        depths = [*depths[:-1], Depth(depths[-1].grid)]
    parts = []
    for depth in depths:
        if depth.token is not None:
            parts.append(depth.token)
        parts.append(depth.grid.mean((1, 2)))
    return torch.cat([functional.normalize(part.float(), dim=1) for part in parts], dim=1)


def join_patches(depths: Sequence[Depth]) -> Tensor:
    """Float32 [N, h, w, C] on the coarsest grid. Stages are layer-normed, to count equally."""
    grids = [depth.grid for depth in depths]
    if grids[0].shape[1:] != grids[-1].shape[1:]:
        rows, columns = grids[-1].shape[1:3]
        maps = [grid.permute(0, 3, 1, 2).float() for grid in grids]
        pooled = [functional.adaptive_avg_pool2d(each, (rows, columns)) for each in maps]
        grids = [functional.layer_norm(p.permute(0, 2, 3, 1), p.shape[1:2]) for p in pooled]
    return torch.cat(grids, dim=3).float()
