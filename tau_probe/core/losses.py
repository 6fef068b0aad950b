"""Contrastive losses over cosine similarities.

`scale` is the inverse temperature: one number, or one for each anchor, as in "Temperature as
Uncertainty in Contrastive Learning". All of them compute in float32.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

Scale = Tensor | float


def cosines(embeddings: Tensor) -> Tensor:
    unit = F.normalize(embeddings.float(), dim=1)
    return unit @ unit.T


def tau_scale(certainty: Tensor, floor: float = 0.1) -> Tensor:
    """The inverse temperature sigmoid(u) / floor. A small u is a hot, uncertain image."""
    return certainty.float().sigmoid() / floor


def supcon(similarity: Tensor, labels: Tensor, scale: Scale) -> Tensor:
    """Supervised contrastive loss on [N, N] cosines, averaged over anchors that have a positive."""
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    logits = _scaled(similarity, scale)
    positive = (labels[:, None] == labels) & ~itself
    count = positive.sum(1)
    others = logits.masked_fill(itself, torch.finfo(logits.dtype).min).logsumexp(1)
    each = others - (logits * positive).sum(1) / count.clamp(min=1)
    return torch.where(count > 0, each, 0).sum() / (count > 0).sum().clamp(min=1)


def simclr(similarity: Tensor, scale: Scale, *, keep_positive: bool = True) -> Tensor:
    """NT-Xent on [2B, 2B] cosines, where rows i and i + B are two views of one image.

    TaU leaves the positive out of the denominator.
    """
    rows = torch.arange(len(similarity), device=similarity.device)
    partner = rows.roll(len(rows) // 2)
    logits = _scaled(similarity, scale)
    left_out = rows[:, None] == rows
    if not keep_positive:
        left_out = left_out | (partner[:, None] == rows)
    return (logits.masked_fill(left_out, -torch.inf).logsumexp(1) - logits[rows, partner]).mean()


def moco(queries: Tensor, keys: Tensor, queue: Tensor, scale: Scale) -> Tensor:
    """InfoNCE of queries [B, D] against their own unit keys and a queue of unit keys [Q, D]."""
    queries = F.normalize(queries.float(), dim=1)
    similarity = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ queue.T], dim=1)
    return -_scaled(similarity, scale).log_softmax(1)[:, 0].mean()


def _scaled(similarity: Tensor, scale: Scale) -> Tensor:
    return similarity.float() * (scale[:, None] if isinstance(scale, Tensor) else scale)


def loss_ranking(predicted: Tensor, actual: Tensor, margin: float = 1.0) -> Tensor:
    """Learning Loss's hinge: each row and its mirror in the batch should be ordered as they are."""
    pairs = len(predicted) // 2
    gap, truth = ((values - values.flip(0))[:pairs].float() for values in (predicted, actual))
    return (margin - torch.where(truth > 0, gap, -gap)).clamp(min=0).mean()
