"""One ridge regression from the joined layers to the classes, which gives four component scores."""

from functools import partial

import torch
from torch import Tensor

from tau_probe.detect.batches import Batch, FittingSet
from .base import Scorer
from .discriminant import MAX_SCATTER_ROWS, fit_discriminant
from .joined_features import JoinedFeatures

_PENALTY = 0.1  # in units of an image's mean squared length, which JoinedFeatures makes 1


class Ridge(Scorer):
    """Regresses one-hot classes on x, with the classes weighted alike. `measure` gives `names`.

    With the predictions r, the within-class scatter W, the total scatter T and the penalty g, the
    components and their stored names are:

    - the log leverage (`leverage`): log x'(T + g)^-1 x, high where known images do not span x;
    - the maximum ridge output (`claim`): minus the largest r;
    - the distance to one-hot (`misfit`): from r to the nearest one-hot vector;
    - the whitened cosine (`cosine`): minus the best cosine to a class mean, whitened by W + g.

    g (W + g)^-1 is kept as I - R'R, where R has a bounded number of rows.
    """

    reduction: Tensor  # R
    directions: Tensor  # g (W + g)^-1 times each class mean
    mean_lengths: Tensor  # each class mean's squared length, after whitening
    mixing: (
        Tensor  # turns products with `directions` into predictions: [K, K], or [D, D] if smaller
    )

    def __init__(self, inner: str | None, labelled: bool) -> None:
        super().__init__("reduction", "directions", "mean_lengths", "mixing")
        self.joined = JoinedFeatures(inner)
        self.names = ["leverage", "claim", "misfit", "cosine"] if labelled else ["leverage"]

    @property
    def inputs(self) -> set[str]:
        return set(self.joined.inputs)

    def fit(self, known: FittingSet) -> None:
        rows = known.sample(MAX_SCATTER_ROWS)
        self.joined.fit(known, rows)
        found = fit_discriminant(known, partial(self.joined, known), rows, _PENALTY)
        self.joined.centre = self.joined.centre + found.centre / self.joined.scale
        self.reduction, self.directions = found.reduction, found.directions
        self.mean_lengths = found.mean_lengths
        # With more classes than columns, the same inverse is cheaper on the other side.
        directions, means = found.directions, found.means
        is_tall = len(means) > means.shape[1]
        between = (directions.T @ means if is_tall else directions @ means.T).double()
        between.diagonal().add_(found.penalty_an_image * len(means))
        self.mixing = torch.linalg.inv(between).float().contiguous()

    def predictions(self, batch: Batch) -> Tensor:
        """r, less a constant, [N, classes]."""
        x = self.joined(batch)
        return self._predictions(x, x @ self.directions.T)

    def _predictions(self, x: Tensor, products: Tensor) -> Tensor:
        """Woodbury's identity turns W into T."""
        if len(self.mixing) == len(self.directions):
            return products @ self.mixing
        return x @ self.mixing @ self.directions.T

    def measure(self, batch: Batch) -> Tensor:
        x = self.joined(batch)
        length = (x.square().sum(1) - (x @ self.reduction.T).square().sum(1)).clamp(min=1e-8)
        products = x @ self.directions.T
        centred = self._predictions(x, products)
        predictions = centred + 1 / len(self.directions)
        best = predictions.amax(1)
        found = {
            "leverage": (length - (centred * products).sum(1)).clamp(min=1e-8).log(),
            "claim": -best,
            "misfit": (predictions.square().sum(1) - 2 * best + 1).clamp(min=0).sqrt(),
            "cosine": -(products / (length[:, None] * self.mean_lengths + 1e-20).sqrt()).amax(1),
        }
        return torch.stack([found[name] for name in self.names], dim=1)
