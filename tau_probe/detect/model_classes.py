"""The outputs of the user's own classifier: what they hold, and their names."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tau_probe.core.arguments import argument
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import require, some
from .diagnostics import Diagnostic, DoubtfulClassOrder

_CONVINCING = 0.5  # of a class's images, which the model must put in the output matched to it
_SUM_TOLERANCE = 0.02  # room for probabilities that were stored in half precision, or rounded


def output_kind(images: Embeddings) -> str:
    """What their `logits` hold: `logits`, or a `softmax`, `log-softmax` or `sigmoid` of them."""
    values = images.extras["logits"]
    in_unit_range = bool(((values >= 0) & (values <= 1)).all())
    if values.shape[1] > 1:
        if in_unit_range and _sum_to_one(values):
            return "softmax"
        if (values <= 0).all() and _sum_to_one(values.exp()):
            return "log-softmax"
    # A backbone that ran here was read before its sigmoid, so its small logits are real ones.
    return "sigmoid" if in_unit_range and images.backbone is None else "logits"


def _sum_to_one(rows: Tensor) -> bool:
    return bool(((rows.sum(1) - 1).abs() <= _SUM_TOLERANCE).all())


def as_logits(values: Tensor, kind: str) -> Tensor:
    """Undo the activation that `output_kind` found. One logit becomes one for each of two classes.

    A softmax loses each row's mean logit. Training hardly moves that from zero, so it is set to
    zero. Left as log-probabilities, every row would have the same `energy`.
    """
    limits = torch.finfo(torch.float32)
    if kind == "sigmoid":
        values = values.logit(limits.eps)
    elif kind == "softmax":
        values = values.clamp_min(limits.tiny).log()
    if values.shape[1] == 1:
        return torch.cat([-values, values], dim=1) / 2
    if kind in ("softmax", "log-softmax"):
        return values - values.mean(1, keepdim=True)
    return values


def model_classes(
    images: Embeddings, given: Sequence[str] | None
) -> tuple[list[str], list[Diagnostic]]:
    """One name for each logit: those given, else matched from the labels, else its number."""
    require(
        "logits" in images.extras,
        f"{argument('classifier', 'model')} needs the model's logits, and this backbone or file "
        "gives none. Use a classifier as the backbone, or store a `logits` array beside the "
        "features. If a checkpoint's head has several layers, pass the module itself, in Python.",
    )
    logits = as_logits(images.extras["logits"], output_kind(images))
    width = logits.shape[1]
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
    is_trained_order = (images.backbone or {}).get("classes") == names
    return names, [DoubtfulClassOrder(poor, names)] if poor and not is_trained_order else []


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
