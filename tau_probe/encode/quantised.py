"""An int8 encoder, with its ranges set on the images that it is about to be fitted on."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from tau_probe.backbones.backbone import Backbone
from tau_probe.core.errors import ImageError, require
from tau_probe.data.fetch import content_hash, read_content
from tau_probe.data.items import Item
from tau_probe.runtime import int8
from tau_probe.runtime.settings import Runtime
from .encoder import CacheChoice, Encoder


def quantised_encoder(
    backbone: Backbone, sample: Iterable[Item], runtime: Runtime, cache: CacheChoice
) -> Encoder:
    int8.require_extra()
    by_hash = {}
    for item in sample:
        with suppress(ImageError):  # The embedding pass reports it.
            content = read_content(item)
            by_hash[content_hash(content)] = backbone.spec.preprocessing.pixels(content)
    require(by_hash, "int8 is set up from images, so give a folder, table or list of them.")
    # In order of content, so that the files' names and order do not change the graph.
    images = [by_hash[key] for key in sorted(by_hash)[: int8.CALIBRATION_IMAGES]]
    graph = int8.quantise(backbone, images)
    spec = replace(backbone.spec, graph=hashlib.sha256(graph).hexdigest())
    return Encoder(spec, runtime, cache, backbone=backbone, graph=graph)
