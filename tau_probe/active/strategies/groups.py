"""The clusters that unfamiliar images form, and the labels that each one holds so far."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tau_probe.core.clusters import average_linkage, cluster_centres
from tau_probe.core.linear_algebra import centred_on
from tau_probe.core.neighbours import nearest
from .base import Candidates

_SAMPLE = 2000  # images to cluster: a bound on time and memory
# The least mean cosine within a cluster, around the known images. Unrelated images are near 0. It
# is loose, because every cluster costs labels.
_CLUSTER_THRESHOLD = 0.1
# A labelled image is inside a cluster if it is nearer the centre than this share of the members.
_EDGE_QUANTILE = 0.25


@dataclass(frozen=True)
class Group:
    rows: Tensor
    known: int  # how many images inside it are labelled with a class
    junk: int  # and how many as junk


def groups_of(candidates: Candidates, rows: Tensor, generator: torch.Generator) -> list[Group]:
    """Average-linkage clusters of these rows, largest first."""
    if len(rows) < 2 or not len(candidates.known):
        return []
    centred = centred_on(candidates.known)
    sample = rows[torch.randperm(len(rows), generator=generator)[:_SAMPLE]]
    unit = centred(candidates.features[sample])
    labels = average_linkage(unit, _CLUSTER_THRESHOLD)
    centres = cluster_centres(unit, labels, int(labels.max()) + 1)

    found = nearest(rows, centres, 1, lambda part: centred(candidates.features[part]))
    to_centre, assigned = found.similarity[:, 0].cpu(), found.rows[:, 0].cpu()
    known_cosines = (centred(candidates.known) @ centres.T).cpu()
    junk_cosines = (centred(candidates.junk) @ centres.T).cpu()
    groups = []
    for number in assigned.unique():
        members = assigned == number
        edge = to_centre[members].quantile(_EDGE_QUANTILE)
        known = int((known_cosines[:, number] >= edge).sum())
        junk = int((junk_cosines[:, number] >= edge).sum())
        groups.append(Group(rows[members], known, junk))
    return sorted(groups, key=lambda group: -len(group.rows))
