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
    """The inverse temperature sigmoid(u) / floor. An uncertain image has a small u."""
    return certainty.float().sigmoid() / floor


def supcon(similarity: Tensor, labels: Tensor, scale: Scale) -> Tensor:
    """Supervised contrastive loss on [N, N] cosines, averaged over anchors that have a positive."""
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    logits = _scaled(similarity, scale)
    positive = (labels[:, None] == labels) & ~itself
    count = positive.sum(1)
    log_denominator = logits.masked_fill(itself, torch.finfo(logits.dtype).min).logsumexp(1)
    per_anchor = log_denominator - (logits * positive).sum(1) / count.clamp(min=1)
    has_positive = count > 0
    return torch.where(has_positive, per_anchor, 0).sum() / has_positive.sum().clamp(min=1)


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
    """Learning Loss's hinge: in each pair of rows, the higher actual loss should be predicted
    higher. Row i is paired with row N - 1 - i.
    """
    pairs = len(predicted) // 2
    predicted_gap = (predicted - predicted.flip(0))[:pairs].float()
    actual_gap = (actual - actual.flip(0))[:pairs].float()
    agreement = torch.where(actual_gap > 0, predicted_gap, -predicted_gap)
    return (margin - agreement).clamp(min=0).mean()
