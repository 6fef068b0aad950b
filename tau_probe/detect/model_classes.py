"""Naming the outputs of the user's own classifier."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import require, some, warn

_CONVINCING = 0.5  # of a class's images, which the model must put in the output matched to it


def model_classes(images: Embeddings, given: Sequence[str] | None) -> list[str]:
    """One name for each logit: those given, else matched from the labels, else its number."""
    require(
        "logits" in images.extras,
        "--classifier model needs the model's logits, and this backbone or file gives none. Use a "
        "classifier as the backbone, or store a `logits` array beside the features.",
    )
    logits = images.extras["logits"]
    width = logits.shape[1]
    require(width > 1, "The model gives one logit. Give one for each class: [0, x] for a sigmoid.")
    labels = sorted(set(filter(None, images.labels)) - {JUNK})
    rows = [row for row, label in enumerate(images.labels) if label and label != JUNK]
    number = {name: index for index, name in enumerate(labels)}
    targets = torch.tensor([number[images.labels[row] or ""] for row in rows], dtype=torch.long)
    votes = torch.zeros(len(labels), width)
    votes.index_put_((targets, logits[rows].argmax(1)), torch.ones(()), accumulate=True)
    votes /= votes.sum(1, keepdim=True)
    names = _matched(labels, votes) if given is None else list(given)
    require(
        len(set(names)) == len(names) == width,
        f"The model has {width} outputs, so it needs {width} distinct class names, in their order. "
        f"It was given {len(set(names))}.",
    )
    strangers = sorted(set(labels) - set(names))
    require(
        not strangers,
        f"The model has no class {some(strangers)}: its classes are {some(names, 10)}. Name them "
        "in their order with --classes, or label the others _junk.",
    )
    agreement = {name: float(votes[row, names.index(name)]) for row, name in enumerate(labels)}
    if poor := [
        f"{name} ({share:.0%})" for name, share in agreement.items() if share < _CONVINCING
    ]:
        warn(
            f"The model gets few images right in {some(poor)}, so the class order may be wrong: "
            f"{some(names, 20)}. Check it, and give it with --classes."
        )
    return names


def _matched(labels: list[str], votes: Tensor) -> list[str]:
    from scipy.optimize import linear_sum_assignment

    width = votes.shape[1]
    require(
        len(labels) <= width,
        f"The data has {len(labels)} classes, and the model only {width} outputs.",
    )
    rows, columns = linear_sum_assignment(votes.numpy(), maximize=True)
    found = {column: labels[row] for row, column in zip(rows, columns, strict=True)}
    return [found.get(i, f"output {i}" if labels else str(i)) for i in range(width)]
