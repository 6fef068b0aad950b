"""The groups that unfamiliar images form, and what the labels so far say of each."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from .base import Candidates, centred_on

_SAMPLE = 2000
# A mean cosine around the known images. Two kinds of image are near 0, and one kind above this.
_ALIKE = 0.1
_EDGE = 0.25  # A label is inside a group if it is nearer the centre than this share of the members.


@dataclass(frozen=True)
class Group:
    rows: Tensor
    known: int  # images inside it that have a class
    junk: int


def groups_of(candidates: Candidates, rows: Tensor, generator: torch.Generator) -> list[Group]:
    """Average-linkage clusters of these rows, largest first."""
    from scipy.cluster.hierarchy import fcluster, linkage

    if len(rows) < 2 or not len(candidates.known):
        return []
    centred = centred_on(candidates.known)
    sample = rows[torch.randperm(len(rows), generator=generator)[:_SAMPLE]]
    unit = centred(candidates.features[sample])
    upper = torch.triu_indices(len(unit), len(unit), 1).unbind()
    distances = (1 - unit @ unit.T)[upper].clamp(min=0).cpu().double().numpy()
    found = torch.from_numpy(fcluster(linkage(distances, "average"), 1 - _ALIKE, "distance")) - 1
    centres = F.normalize(F.one_hot(found.long()).T.to(unit) @ unit)
    nearest = [(centred(candidates.features[p]) @ centres.T).max(1) for p in rows.split(4096)]
    closeness, member = (torch.cat(column).cpu() for column in zip(*nearest, strict=True))
    labelled = candidates.known, candidates.junk
    known, junk = ((centred(each) @ centres.T).cpu() for each in labelled)
    groups = []
    for number in member.unique():
        edge = closeness[member == number].quantile(_EDGE)
        inside = (int((each[:, number] >= edge).sum()) for each in (known, junk))
        groups.append(Group(rows[member == number], *inside))
    return sorted(groups, key=lambda group: -len(group.rows))
