"""One ridge regression from the joined layers to the classes, which gives four component scores."""

import torch
from torch import Tensor

from tau_probe.detect.batches import Batch, FittingSet
from .base import Scorer
from .joined_features import JoinedFeatures

_PENALTY = 0.1  # in units of an image's mean squared length, which JoinedFeatures makes 1
_MAX_RANK = 512  # a bound on the probe's size, and on the time to score
_MAX_SCATTER_ROWS = 4096  # a bound on the time to fit
_ROWS_AT_ONCE = 4096  # a bound on memory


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
    mixing: Tensor  # from products with `directions` to predictions

    def __init__(self, inner: str | None, labelled: bool) -> None:
        super().__init__("reduction", "directions", "mean_lengths", "mixing")
        self.joined = JoinedFeatures(inner)
        self.names = ["leverage", "claim", "misfit", "cosine"] if labelled else ["leverage"]

    @property
    def inputs(self) -> set[str]:
        return set(self.joined.inputs)

    def fit(self, known: FittingSet) -> None:
        rows = known.sample(_MAX_SCATTER_ROWS)
        self.joined.fit(known, rows)
        means = self._class_means(known)
        self.joined.centre = self.joined.centre + means.mean(0) / self.joined.scale
        means = means - means.mean(0)
        residuals = _sketch(self.joined(known, rows) - means[known.targets[rows]], known)
        # Each row of the sketch stands for several images, so the penalty grows to match.
        penalty = _PENALTY * len(rows) / len(residuals)
        gram = (residuals @ residuals.T).double()
        gram.diagonal().add_(penalty)
        root = torch.linalg.cholesky(gram).float()
        self.reduction = torch.linalg.solve_triangular(root, residuals, upper=False).contiguous()
        self.directions = means - means @ self.reduction.T @ self.reduction
        between = (self.directions @ means.T).double()
        self.mean_lengths = between.diag().float().clamp(min=0)
        prior = penalty * len(means) / len(rows) * torch.eye(len(means), device=known.device)
        self.mixing = torch.linalg.inv(between + prior).float().contiguous()

    def predictions(self, batch: Batch) -> Tensor:
        """r, less a constant, [N, classes]."""
        return self.joined(batch) @ self.directions.T @ self.mixing

    def measure(self, batch: Batch) -> Tensor:
        x = self.joined(batch)
        length = (x.square().sum(1) - (x @ self.reduction.T).square().sum(1)).clamp(min=1e-8)
        products = x @ self.directions.T
        centred = products @ self.mixing  # Woodbury's identity turns W into T.
        predictions = centred + 1 / len(self.mixing)
        best = predictions.amax(1)
        found = {
            "leverage": (length - (centred * products).sum(1)).clamp(min=1e-8).log(),
            "claim": -best,
            "misfit": (predictions.square().sum(1) - 2 * best + 1).clamp(min=0).sqrt(),
            "cosine": -(products / (length[:, None] * self.mean_lengths + 1e-20).sqrt()).amax(1),
        }
        return torch.stack([found[name] for name in self.names], dim=1)

    def _class_means(self, known: FittingSet) -> Tensor:
        counts, targets = known.targets.bincount().to(known.device), known.targets.to(known.device)
        sums = known.features.new_zeros(len(counts), len(self.joined.scale))
        for rows in torch.arange(len(known)).split(_ROWS_AT_ONCE):
            sums.index_add_(0, targets[rows], self.joined(known, rows))
        return sums / counts[:, None]


def _sketch(residuals: Tensor, known: FittingSet) -> Tensor:
    """Fewer rows with nearly the same scatter, by a randomised range finder."""
    rank = min(_MAX_RANK, residuals.shape[1])
    if len(residuals) <= rank:
        return residuals
    mixed = torch.randn(rank, len(residuals), generator=known.generator()).to(residuals) @ residuals
    return torch.linalg.qr(residuals @ mixed.T).Q.T @ residuals
