"""Finding near-copies from their features: frames of one scene, or one picture saved twice."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_NEAR = 0.1  # of the mean squared distance between two images of a class
_LARGEST_SHARE = 0.06  # A larger group is a kind of image, not a scene.
_TRIES = 3
_ANCHORS = 20_000**2  # over the number of images: how many others each is compared with
_VALUES_AT_ONCE = 1 << 23
_COPY_RATIO = 0.2  # of the squared distance to the nearest other scene
_FEWEST_DIMENSIONS = 12  # With fewer, everything has a close neighbour.


def scenes(features: Tensor, targets: Tensor) -> tuple[Tensor, list[int]]:
    """For each row, the first row of its group of near-copies within its class.

    Also the sizes of the groups that were as tight, but too large to be taken for scenes.
    """
    first, kinds = torch.arange(len(features)), list[int]()
    if features.shape[1] < _FEWEST_DIMENSIONS:
        return first, kinds
    classes = _by_class(targets)
    largest = max(3, _LARGEST_SHARE * len(features))
    anchors = max(_ANCHORS // max(len(features), 1), 2000)
    widest = _NEAR * _spread(features, classes)
    waiting = [(rows, widest, _TRIES) for rows in classes if len(rows) > 1]
    while waiting:
        rows, radius, tries = waiting.pop()
        for group in _linked(features, rows, radius, anchors):
            if len(group) <= largest:
                first[group] = group.min()
            elif tries > 1:
                spread = _spread(features, [group])
                kinds += [len(group)] * (tries == _TRIES and spread < widest)
                waiting.append((group, _NEAR * min(spread, radius), tries - 1))
    return first, kinds


def copies_among(queries: Tensor, known: Tensor, targets: Tensor) -> Tensor:
    """Which queries are far closer to one known scene than to any other."""
    scene = scenes(known, targets)[0]
    if known.shape[1] < _FEWEST_DIMENSIONS or len(scene.unique()) < 2:
        return torch.zeros(len(queries), dtype=torch.bool)
    radius = _NEAR * _spread(known, _by_class(targets))
    bank, found = F.normalize(known), []
    for part in queries.split(max(1, _VALUES_AT_ONCE // len(bank))):
        distances = 2 - 2 * F.normalize(part) @ bank.T
        nearest, row = distances.min(1)
        other = distances.masked_fill(scene[row, None] == scene, torch.inf).amin(1)
        found.append((nearest <= radius) & (nearest < _COPY_RATIO * other))
    return torch.cat(found)


def _by_class(targets: Tensor) -> list[Tensor]:
    return list(filter(len, targets.argsort(stable=True).split(targets.bincount().tolist())))


def _spread(features: Tensor, sets: list[Tensor]) -> float:
    """The mean squared distance between two unit features of one set."""
    scatter = 0.0
    for rows in sets:
        total = torch.stack([F.normalize(features[p]).double().sum(0) for p in rows.split(8192)])
        scatter += len(rows) - float(total.sum(0).square().sum()) / len(rows)
    return 2 * scatter / max(sum(map(len, sets)), 1)


def _linked(features: Tensor, rows: Tensor, radius: float, anchors: int) -> list[Tensor]:
    """The groups of two or more rows that chains of near pairs join."""
    places = torch.linspace(0, len(rows) - 1, min(len(rows), anchors)).round().long()
    others, ends = F.normalize(features[rows[places]]), torch.empty(len(rows), 2).long()
    for part in torch.arange(len(rows)).split(max(1, _VALUES_AT_ONCE // len(others))):
        near = F.normalize(features[rows[part]]) @ others.T >= 1 - radius / 2
        # Two links a row join nearly all that every link would, and take no memory.
        extremes = near.byte().argmax(1), len(others) - 1 - near.flip(1).byte().argmax(1)
        linked = places[torch.stack(extremes, 1).cpu()]
        ends[part] = torch.where(near.any(1, keepdim=True).cpu(), linked, part[:, None])
    starts, stops = np.arange(len(rows)).repeat(2), ends.flatten().numpy()
    if (starts == stops).all():
        return []
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(starts), bool), (starts, stops)), shape=(len(rows),) * 2)
    group = torch.from_numpy(csgraph.connected_components(graph, directed=False)[1]).long()
    groups = rows[group.argsort(stable=True)].split(group.bincount().tolist())
    return [each for each in groups if len(each) > 1]
