"""Names of what does not belong, for a backbone that embeds text beside images."""

from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.errors import require, some
from tau_probe.detect.batches import Batch
from .base import Scorer
from .words import TextEncoder, distinct_words, embed_words


class NegativeNames(Scorer):
    """log sum exp(s cos) over the negative names, minus the same over the class names.

    s is the model's own logit scale. See ["Negative Label Guided OOD Detection with Pretrained
    Vision-Language Models"](https://openreview.net/forum?id=xUO1HXz4an).
    """

    wanted: Tensor  # s times the unit embedding of each class name
    unwanted: Tensor

    def __init__(self, names: Iterable[str] = ()) -> None:
        super().__init__("wanted", "unwanted")
        self.names = list(names)

    @classmethod
    def from_text(
        cls, classes: Sequence[str], negatives: str | Sequence[str], encode: TextEncoder
    ) -> "NegativeNames":
        names = distinct_words(negatives.split(",") if isinstance(negatives, str) else negatives)
        require(classes, "Negative names are weighed against class names, so give classes too.")
        taken = {name.casefold() for name in distinct_words(classes)}
        both = [name for name in names if name.casefold() in taken]
        require(not both, f"A name cannot be both a class and a negative: {some(both)}.")
        embedded, scale = embed_words([*classes, *names], encode)
        scorer = cls(names)
        scorer.wanted = scale * embedded[: len(classes)]
        scorer.unwanted = scale * embedded[len(classes) :]
        return scorer

    def forward(self, batch: Batch) -> Tensor:
        unit = F.normalize(batch.features)
        return (unit @ self.unwanted.T).logsumexp(1) - (unit @ self.wanted.T).logsumexp(1)

    def summary(self) -> str:
        return f"against {some(self.names, 5)}"
