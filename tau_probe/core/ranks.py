"""Rows by group: each row's rank in its group, and each group's rows."""

import torch
from torch import Tensor


def rank_within(groups: Tensor) -> Tensor:
    """For each row, how many earlier rows share its group.

    Sorting by this takes from each group in turn, which keeps a sample balanced.
    """
    order = groups.argsort(stable=True)
    ordered = groups[order]
    ranks = torch.empty_like(order)
    ranks[order] = torch.arange(len(order)) - torch.searchsorted(ordered, ordered)
    return ranks


def rows_by_group(groups: Tensor) -> list[Tensor]:
    """The rows of each group that has any, in the order of the groups' numbers."""
    sizes = groups.unique(return_counts=True)[1]
    return list(groups.argsort(stable=True).split(sizes.tolist()))
