"""`tau-linear`: the frozen head of "Temperature as Uncertainty in Contrastive Learning".

One linear layer on the backbone's unnormalised output gives u, trained by the SimCLR form of the
loss on cosines between those same outputs. The output is the logits, where the backbone has them.
"""

import torch
from torch import Tensor

from tau_probe.core import losses
from tau_probe.core.embeddings import VIEWS, Outputs
from tau_probe.core.errors import TauProbeError

from .base import Known, Needs
from .tau import Temperature

# The published 100 ImageNet epochs at 1e-4, restated as a budget that suits a small folder.
_STEPS = 400
_LEARNING_RATE = 1e-2
_BATCH_IMAGES = 256
_MAX_IMAGES = 2500


class LinearTau(Temperature):
    needs = Needs(outputs=("logits",), views=True)

    weight: Tensor
    bias: Tensor

    def __init__(self, source: str) -> None:
        super().__init__("weight", "bias")
        self.settings = {"source": source}

    @classmethod
    def suited_to(cls, known: Known) -> "LinearTau":
        source = "logits" if "logits" in known.outputs else "features"
        if VIEWS + source not in known.outputs or len(known) < 4:
            raise TauProbeError(
                "tau-linear needs augmented views of at least 4 images. Fit it on images, or on "
                "the output of `embed --scorer tau-linear`."
            )
        return cls(source)

    @property
    def inputs(self) -> set[str]:
        return {self.settings["source"]}

    def fit(self, known: Known) -> None:
        views = known.outputs[VIEWS + self.settings["source"]][known.sample(_MAX_IMAGES), :2]
        images, outputs = len(views), views.transpose(0, 1).flatten(0, 1)
        similarity = losses.cosines(outputs)
        weight = torch.zeros(outputs.shape[1], requires_grad=True)
        bias = torch.zeros((), requires_grad=True)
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

    def measure(self, outputs: Outputs) -> Tensor:
        return -((outputs[self.settings["source"]] * self.weight).sum(1) + self.bias)
