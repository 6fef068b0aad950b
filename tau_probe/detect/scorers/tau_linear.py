"""`tau-linear`: the frozen head of "Temperature as Uncertainty in Contrastive Learning".

One linear layer on the backbone's unnormalised output gives u, trained by the SimCLR form of the
loss on cosines between those same outputs. The output is the logits, where the backbone has them.
"""

import torch
from torch import Tensor

from tau_probe.core import losses
from tau_probe.core.embeddings import VIEWS
from tau_probe.core.errors import TauProbeError
from tau_probe.detect.batches import Batch, FittingSet
from .base import Scorer

# The published 100 ImageNet epochs at 1e-4, restated as a budget that suits a small folder.
_STEPS = 400
_LEARNING_RATE = 1e-2
_BATCH_IMAGES = 256
_MAX_IMAGES = 2500  # a bound on memory: the cosines between all their views are held at once
_MIN_IMAGES = 4  # Every fold needs negatives to contrast with.


class LinearTau(Scorer):
    """`tau-linear`: -u, where u = w . x + b scales an anchor's cosines by sigmoid(u) / 0.1.

    The frozen head of ["Temperature as Uncertainty in Contrastive
    Learning"](https://arxiv.org/abs/2110.04403). It needs images, not bare features.

    Args:
        source: The output x. None is `logits` where the backbone has them, else `features`.

    Examples:
        >>> probe = Probe.fit("train/", backbone=model, scorer=scorers.LinearTau())
        >>> probe.score("test/").temperature.shape
        (30,)
    """

    wants = ("logits",)
    wants_views = True
    floor: float = 0.1

    weight: Tensor
    bias: Tensor

    def __init__(self, source: str | None = None) -> None:
        super().__init__("weight", "bias")
        self.source = source

    def prepared(self, known: FittingSet) -> Scorer:
        source = self.source or ("logits" if "logits" in known else "features")
        if VIEWS + source not in known or len(known) < _MIN_IMAGES:
            raise TauProbeError(
                f"tau-linear needs augmented views of at least {_MIN_IMAGES} images. Fit it on "
                "images, or on the output of `tau-probe embed --scorer tau-linear`."
            )
        return LinearTau(source)

    @property
    def inputs(self) -> set[str]:
        return {str(self.source)}

    def fit(self, known: FittingSet) -> None:
        views = known[VIEWS + str(self.source)][known.sample(_MAX_IMAGES), :2]
        images, outputs = len(views), views.transpose(0, 1).flatten(0, 1)
        similarity = losses.cosines(outputs)
        weight = outputs.new_zeros(outputs.shape[1], requires_grad=True)
        bias = outputs.new_zeros((), requires_grad=True)
        optimiser = torch.optim.SGD([weight, bias], lr=_LEARNING_RATE, momentum=0.9)
        generator = known.generator()
        for _ in range(_STEPS if images > 1 else 0):
            chosen = torch.randperm(images, generator=generator)[:_BATCH_IMAGES]
            rows = torch.cat([chosen, chosen + images])
            scale = losses.tau_scale(outputs[rows] @ weight + bias, self.floor)
            optimiser.zero_grad()
            losses.simclr(similarity[rows][:, rows], scale, keep_positive=False).backward()
            optimiser.step()
        self.weight, self.bias = weight.detach(), bias.detach()

    def forward(self, batch: Batch) -> Tensor:
        return -((batch[str(self.source)] * self.weight).sum(1) + self.bias)
