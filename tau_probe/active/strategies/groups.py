"""The groups that unfamiliar images form, and the labels that each one holds so far."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tau_probe.detect.lookalikes import MAX_CLUSTERED, Grouper
from .base import Candidates

# A labelled image is inside a group if it is nearer the centre than this share of the members.
_EDGE_QUANTILE = 0.25
_ROWS_AT_ONCE = 8192  # a bound on memory


@dataclass(frozen=True)
class Group:
    rows: Tensor
    known: int  # how many images inside it are labelled with a class
    junk: int  # and how many as junk


def groups_of(candidates: Candidates, rows: Tensor, generator: torch.Generator) -> list[Group]:
    """The groups among these rows, largest first."""
    if not len(rows) or not len(candidates.known):
        return []
    features, known, junk = candidates.features, candidates.known.cpu(), candidates.junk.cpu()
    shuffled = rows[torch.randperm(len(rows), generator=generator)]
    grouper = Grouper(features[shuffled[:MAX_CLUSTERED]], known)
    numbers = torch.cat([grouper(features[part]) for part in shuffled.split(_ROWS_AT_ONCE)])
    groups = []
    for number in numbers[numbers > 0].unique().tolist():
        members = shuffled[numbers == number]
        own = grouper.closeness(features[members[:MAX_CLUSTERED]], number)
        edge = own.quantile(_EDGE_QUANTILE)
        inside = (int((grouper.closeness(each, number) >= edge).sum()) for each in (known, junk))
        groups.append(Group(members.sort().values, *inside))
    return sorted(groups, key=lambda group: -len(group.rows))
