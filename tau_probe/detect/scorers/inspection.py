"""`inspect`: small defects, and parts that are missing, swapped or misplaced."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.patches import PATCHES, Patches
from tau_probe.detect.batches import Batch, FittingSet
from tau_probe.detect.patches.defects import Defects
from tau_probe.detect.patches.maps import top_patch_mean
from tau_probe.detect.patches.models import CellGaussian, PatchSubspace, PlaceScale, WholeImages
from .base import MIN_HELD_OUT, Scorer
from .patch import VARIANCE, Patch

_MAX_WHOLE_IMAGES = 1000  # a bound on the probe's size
# The least standard deviation of a component. With identical known images, it would otherwise be
# zero, and any change would score enormously.
_LEAST_SPREAD = 0.01
# Nearer a hard maximum than log sum exp is, so that components which see nothing add little noise.
_SHARPNESS = 2.0
# How many standard deviations are taken off a component, so that it uses up less of alpha.
_UNALIGNED_MARGIN = 2.0  # off the cells and the whole image, where places explain nothing
_RESIDUAL_MARGIN = 0.25  # It rises with the patches' score, which would otherwise count double.
_JUNK_MARGIN = 0.5
# The scale by place is dropped if it widens the held-out patch scores by more than this factor. On
# parts and textures it leaves them as they are. Where people or things move about, it doubles them.
_MAX_WIDENING = 1.4

# The columns of the measures. With a residual, two more end them: the patches and the residual
# without the scale by place.
_PATCH, _CELL, _WHOLE, _RESIDUAL, _JUNK = range(5)


class Inspection(Patch):
    """`inspect`: a soft maximum of four component scores, in the units of the first.

    They are the `patch` score; the same for 16 x 16 cells, each against what is usually in its
    place; the whitened distance to the nearest known image; and the `patch-fre` score. In the first
    and the last, a patch's distance is relative to the usual residual in its place, unless that
    spreads the held-out images' scores. Their logarithms are standardised out of fold to z_i, and
    joined as log(sum exp(2 z_i)) / 2. The less aligned the images are, the more is taken off the
    second and third z. Images labelled `_junk` add a fifth: how much five patches are like their
    most unusual ones. With fewer than four images to hold out, these cannot be put on one scale,
    and the patches alone count.

    Args:
        bank: The most known patches to keep.
        layers: Set by fitting: whether the backbone has pooled inner layers.
        residual: Set by fitting. A stored probe that lacks it joins the first three components, as
            log sum exp(z_i), and treats all places alike.
        junk: Set by fitting: whether there were images labelled `_junk`.

    Examples:
        >>> Probe.fit("train/", backbone=model, scorer=scorers.Inspection(bank=256)).scorers
        ['inspect']
    """

    wants: ClassVar[tuple[str, ...]] = (PATCHES, "layers")
    tunes = True

    offsets: Tensor
    spreads: Tensor
    by_place: Tensor

    def __init__(
        self, bank: int = 2048, layers: bool = True, residual: bool = False, junk: bool = False
    ) -> None:
        super().__init__(bank)
        self.layers = layers
        self.layout = CellGaussian()
        self.whole = WholeImages()
        self._choose_components(residual=residual, junk=junk)

    def _choose_components(self, *, residual: bool, junk: bool) -> None:
        self.residual, self.junk = residual, junk
        self.subspace = PatchSubspace() if residual else None
        self.places = PlaceScale() if residual else None
        self.defects = Defects() if junk else None
        self._junk_patches: Patches | None = None  # only while it is fitted
        self.register_buffer("offsets", torch.empty(0))
        self.register_buffer("spreads", torch.empty(0))
        self.register_buffer("by_place", torch.ones(()) if residual else None)

    @property
    def inputs(self) -> set[str]:
        return {"features", PATCHES} | ({"layers"} if self.layers else set())

    def prepared(self, known: FittingSet) -> Scorer:
        self.layers = self.layers and "layers" in known
        self._choose_components(residual=True, junk=False)
        return super().prepared(known)

    def look_for(self, junk: Patches) -> None:
        """Learn these images' defects too, in every fold. Call it after `prepared`."""
        self._choose_components(residual=True, junk=True)
        self._junk_patches = junk

    def fit(self, known: FittingSet) -> None:
        super().fit(known)
        self.layout.fit(known)
        self.whole.fit(self._pooled(known.take(known.sample(_MAX_WHOLE_IMAGES))))
        if self.subspace is not None and self.places is not None:
            self.subspace.fit(known, VARIANCE)
            self.places.fit(known, self.subspace)
        if self.defects is not None and self._junk_patches is not None:
            self.defects.fit(self._junk_patches, self.known, self._patch_map)

    def examine(self, batch: Batch) -> tuple[Tensor, Tensor]:
        grids = batch[PATCHES]
        maps, unscaled = {_PATCH: self.known(grids), _CELL: self.layout(grids)}, []
        if self.subspace is not None and self.places is not None:
            maps[_RESIDUAL] = self.subspace(grids)
            for column in (_PATCH, _RESIDUAL):
                unscaled.append(top_patch_mean(maps[column]).log())
                maps[column] = maps[column].lerp(self.places(maps[column]), self.by_place)
        columns = {column: top_patch_mean(each).log() for column, each in maps.items()}
        columns[_WHOLE] = self.whole(self._pooled(batch)).log()
        if self.defects is not None:
            maps[_JUNK] = self.defects(self.known.unit(grids))
            columns[_JUNK] = top_patch_mean(maps[_JUNK])
        measures = torch.stack([columns[column] for column in sorted(columns)] + unscaled, 1)
        return measures, self._blended(maps, measures) if len(self.offsets) else maps[_PATCH]

    def _patch_map(self, grids: Tensor) -> Tensor:
        distances: Tensor = self.known(grids)
        return distances if self.places is None else self.places(distances)

    def _blended(self, maps: dict[int, Tensor], measures: Tensor) -> Tensor:
        """The maps in the patches' units, each weighted by its component's share of the score."""
        shares = self._sharpened(measures).softmax(1)[:, :, None, None]
        gains = (self.offsets[_PATCH] - self.offsets[:_JUNK]).exp()
        cell_map = F.interpolate(maps[_CELL][:, None], maps[_PATCH].shape[1:], mode="bilinear")
        blend = shares[:, _PATCH] * maps[_PATCH]
        # The whole image has no map, so the cells show its share too.
        blend = blend + (shares[:, _CELL] + shares[:, _WHOLE]) * gains[_CELL] * cell_map[:, 0]
        if _RESIDUAL in maps:
            blend = blend + shares[:, _RESIDUAL] * gains[_RESIDUAL] * maps[_RESIDUAL]
        if _JUNK in maps:
            standardised = (maps[_JUNK] - self.offsets[_JUNK]) / self.spreads[_JUNK]
            blend = blend + shares[:, _JUNK] * self._in_patch_units(standardised)
        return blend

    def tune(self, held_out: FittingSet, measures: Tensor, view_measures: Tensor | None) -> None:
        self._junk_patches = None
        if len(measures) < MIN_HELD_OUT:
            return
        if self.residual:
            spreads = measures.std(0).clamp(min=_LEAST_SPREAD)
            self.by_place = (spreads[_PATCH] <= _MAX_WIDENING * spreads[-2]).float()
        components = self._components(measures)
        self.spreads = components.std(0).clamp(min=_LEAST_SPREAD)
        self.offsets = components.mean(0) + self._margins().to(measures) * self.spreads

    def _components(self, measures: Tensor) -> Tensor:
        """Of the patches' and the residual's two columns each, the one that tuning chose."""
        if not self.residual:
            return measures
        *columns, patch, residual = measures.unbind(1)
        for column, unscaled in ((_PATCH, patch), (_RESIDUAL, residual)):
            columns[column] = unscaled.lerp(columns[column], self.by_place)
        return torch.stack(columns, 1)

    def _margins(self) -> Tensor:
        if not self.residual:
            return torch.zeros(_RESIDUAL)
        # On a texture, the cells and the whole image vary for no fault, and hide what patches show.
        layout = _UNALIGNED_MARGIN * (1 - self.layout.alignment())
        return torch.tensor([0, layout, layout, _RESIDUAL_MARGIN] + [_JUNK_MARGIN] * self.junk)

    def combine(self, measures: Tensor) -> Tensor:
        if not len(self.offsets):
            return measures[:, _PATCH].exp()
        return self._in_patch_units(self._sharpened(measures).logsumexp(1) / self._sharpness)

    def summary(self) -> str:
        if self.defects is None or not len(self.offsets):
            return ""
        return f"looks for the defects in {len(self.defects.examples):,} junk images"

    @property
    def _sharpness(self) -> float:
        return _SHARPNESS if self.residual else 1.0

    def _sharpened(self, measures: Tensor) -> Tensor:
        return self._sharpness * (self._components(measures) - self.offsets) / self.spreads

    def _in_patch_units(self, standardised: Tensor) -> Tensor:
        log_ratio = standardised * self.spreads[_PATCH]
        # Undo the logarithm, but continue linearly above zero so that the score cannot overflow.
        ratio = log_ratio.clamp(max=0).exp() + log_ratio.clamp(min=0)
        return self.offsets[_PATCH].exp() * ratio

    def _pooled(self, batch: Batch) -> Tensor:
        unit = F.normalize(batch.features)
        return torch.cat([unit, batch["layers"]], dim=1) if self.layers else unit
