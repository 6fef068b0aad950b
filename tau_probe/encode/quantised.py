"""An int8 encoder, with its ranges set on the images that it is about to be fitted on."""

import hashlib
import heapq
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from tau_probe.backbones.backbone import Backbone
from tau_probe.core.errors import ImageError, TauProbeError
from tau_probe.data.fetch import content_hash, read_content
from tau_probe.data.items import Item
from tau_probe.runtime import int8
from tau_probe.runtime.settings import Runtime
from .encoder import CacheChoice, Encoder

_LOOKED_AT = 5000


def quantised_encoder(
    backbone: Backbone, items: Iterable[Item], runtime: Runtime, cache: CacheChoice
) -> Encoder:
    int8.require_extra()
    preprocessing = backbone.spec.preprocessing
    # Chosen by content, so that the same images give the same graph wherever they are stored.
    sample = heapq.nsmallest(int8.CALIBRATION_IMAGES, islice(items, _LOOKED_AT), key=_key)
    images = []
    for item in sample:
        with suppress(ImageError):  # The embedding pass reports it.
            images.append(preprocessing.pixels(read_content(item)))
    if not images:
        raise TauProbeError("int8 is set up from images, so give a folder, table or list of them.")
    graph = int8.quantise(backbone, images)
    spec = replace(backbone.spec, graph=hashlib.sha256(graph).hexdigest())
    return Encoder(spec, runtime, cache, backbone=backbone, graph=graph)


def _key(item: Item) -> str:
    try:
        return content_hash(read_content(item))
    except ImageError:
        return "unreadable"  # after every hash
