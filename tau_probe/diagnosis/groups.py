"""A diagnosis's groups: the look-alikes among the new images, and the shifted ones by class."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.embeddings import Embeddings
from tau_probe.core.neighbours import nearest
from tau_probe.core.ranks import rows_by_group
from .judge import Judge
from .known_images import KnownImages
from .result import NEW, SHIFTED, Diagnosis, GroupSummary

_MIN_SIZE = 3


def set_groups(found: Diagnosis, look_alikes: np.ndarray, rivals: list[int], judge: Judge) -> None:
    """Number the groups from 1: the new ones, the doubtful ones, and then the shifted ones.

    `look_alikes` holds each new image's number from a `Grouper`, and 0 for any other image.
    `rivals` holds those of the judge's false alarms.
    """
    verdicts = np.array(found.verdict, object)
    labels = np.unique([label or "" for label in found.label], return_inverse=True)[1]
    keys = np.where(verdicts == SHIFTED, -1 - labels, look_alikes)
    judged = int(np.isfinite(found.p_value).sum()) - found.fitted
    groups = []
    for members in rows_by_group(torch.from_numpy(keys)):
        rows = members.tolist()
        key = keys[rows[0]]
        if key < 0 or (key > 0 and len(rows) >= _MIN_SIZE):
            p_values = torch.from_numpy(found.p_value[rows])
            is_real = key < 0 or judge.exceeds_chance(p_values, judged, rivals.count(key))
            groups.append((bool(key < 0), not is_real, rows))
    groups.sort(key=lambda group: (*group[:2], -len(group[2])))
    for number, (is_shifted, is_doubtful, rows) in enumerate(groups, 1):
        ((label, _),) = Counter(found.label[row] for row in rows).most_common(1)
        verdict = SHIFTED if is_shifted else NEW
        found.groups.append(GroupSummary(number, verdict, len(rows), label, is_doubtful))
        for row in rows:
            found.group[row] = number


def nearest_known(known: KnownImages, centre: Tensor, label: str | None, count: int) -> Embeddings:
    """The known images of a class that lie nearest to the centre of a group."""
    images = Embeddings.concatenate([known.images, known.junk])
    if not len(images):
        return images
    rows = [row for row, each in enumerate(images.labels) if each == label]
    images = images[rows] if rows else images
    return images[nearest(centre[None], F.normalize(images.features), count).rows[0]]
