"""A probe that reads a model which a service already runs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tau_probe.backbones import loader
from tau_probe.core.devices import using
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError
from tau_probe.data.fetch import read_content
from tau_probe.data.input_types import Images
from tau_probe.data.sources import Source
from tau_probe.detect.detector import Detector
from tau_probe.detect.scores import Scores
from tau_probe.encode.encoder import Encoder


class Attached:
    """Call it in the model's place: one forward pass gives the model's output and the Scores."""

    def __init__(self, encoder: Encoder, detector: Detector, model: nn.Module) -> None:
        spec = encoder.spec
        copy = encoder.verified(loader.from_stored_module(model, spec))
        self._through_head = encoder.through_head
        self._detector, self._preprocessing = detector, spec.preprocessing
        self._network = loader.adapt(model, spec.layer)
        self._network.adopt_survey(copy.network)

    def preprocess(self, images: Images) -> Tensor:
        """Images as the [N, C, H, W] that the probe was fitted on, on the model's device."""
        settings = self._preprocessing
        items = Source(images, labelled=False)
        pixels = [settings.pixels(read_content(item)) for item in items]
        planes = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2) / 255
        weights = next(self._network.image_parameters(), planes)
        with using(weights.device):
            return settings.normalised(planes).to(weights.device, weights.dtype)

    def __call__(self, pixels: Tensor) -> tuple[Any, Scores]:
        if self._network.model.training:
            raise TauProbeError(
                "The model is in training mode, which moves its features: call eval()."
            )
        channels = 1 if self._preprocessing.channels == "grey" else 3
        if tuple(pixels.shape[1:]) != (expected := (channels, *self._preprocessing.size)):
            raise TauProbeError(
                f"The probe was fitted on images shaped {list(expected)}, not "
                f"{list(pixels.shape[1:])}. Use `preprocess`, or fit at this size."
            )
        with using(pixels.device):
            own, outputs = self._network(pixels)
            outputs = self._through_head(outputs)
            embeddings = Embeddings(outputs.pop("features"), extras=outputs)
        return own, self._detector.score(embeddings)
