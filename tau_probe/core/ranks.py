"""Taking from groups in turn, which keeps samples and batches balanced."""

import torch
from torch import Tensor


def rank_within(groups: Tensor) -> Tensor:
    """For each row, how many earlier rows share its group."""
    order = groups.argsort(stable=True)
    ordered = groups[order]
    ranks = torch.empty_like(order)
    ranks[order] = torch.arange(len(order)) - torch.searchsorted(ordered, ordered)
    return ranks
