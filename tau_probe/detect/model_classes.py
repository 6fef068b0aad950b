"""Naming the outputs of the user's own classifier."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tau_probe.core.arguments import argument
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import require, some
from .diagnostics import Diagnostic, DoubtfulClassOrder

_CONVINCING = 0.5  # of a class's images, which the model must put in the output matched to it


def model_classes(
    images: Embeddings, given: Sequence[str] | None
) -> tuple[list[str], list[Diagnostic]]:
    """One name for each logit: those given, else matched from the labels, else its number."""
    require(
        "logits" in images.extras,
        f"{argument('classifier', 'model')} needs the model's logits, and this backbone or file "
        "gives none. Use a classifier as the backbone, or store a `logits` array beside the "
        "features.",
    )
    logits = images.extras["logits"]
    width = logits.shape[1]
    require(width > 1, "The model gives one logit. Give one for each class: [0, x] for a sigmoid.")
    labels = sorted(set(filter(None, images.labels)) - {JUNK})
    rows = [row for row, label in enumerate(images.labels) if label and label != JUNK]
    number = {name: index for index, name in enumerate(labels)}
    targets = torch.tensor([number[images.labels[row] or ""] for row in rows], dtype=torch.long)
    votes = torch.zeros(len(labels), width)  # the share of each label's images in each output
    votes.index_put_((targets, logits[rows].argmax(1)), torch.ones(()), accumulate=True)
    votes /= votes.sum(1, keepdim=True)
    names = _matched(labels, votes) if given is None else list(given)
    require(
        len(set(names)) == len(names) == width,
        f"The model has {width} outputs, so it needs {width} distinct class names, in their order. "
        f"It was given {len(set(names))}.",
    )
    unknown = sorted(set(labels) - set(names))
    require(
        not unknown,
        f"The model has no class {some(unknown)}: its classes are {some(names, 10)}. Name them "
        f"in their order with {argument('classes')}, or label the others _junk.",
    )
    agreement = {name: float(votes[row, names.index(name)]) for row, name in enumerate(labels)}
    poor = {name: share for name, share in agreement.items() if share < _CONVINCING}
    return names, [DoubtfulClassOrder(poor, names)] if poor else []


def _matched(labels: list[str], votes: Tensor) -> list[str]:
    from scipy.optimize import linear_sum_assignment

    width = votes.shape[1]
    require(
        len(labels) <= width,
        f"The data has {len(labels)} classes, and the model only {width} outputs.",
    )
    rows, columns = linear_sum_assignment(votes.numpy(), maximize=True)
    found = {column: labels[row] for row, column in zip(rows, columns, strict=True)}
    unmatched = "output {}" if labels else "{}"  # A bare number could clash with a label.
    return [found.get(index, unmatched.format(index)) for index in range(width)]
