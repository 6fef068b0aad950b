"""The JSON description that identifies a backbone and rebuilds it."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tau_probe.core.errors import TauProbeError
from .preprocessing import Preprocessing

# The relative change allowed in a signature: room for rounding in other libraries and CPUs.
_SIGNATURE_TOLERANCE = 0.02
OTHER_OUTPUTS = "other outputs, from the same weights,"  # a result of `differs_from`


@dataclass(frozen=True)
class BackboneSpec:
    library: str  # timm, open_clip, transformers, encoder (trained here) or module (the user's)
    name: str  # resolved, with its tag
    preprocessing: Preprocessing
    weights: str  # a hash of the values, whatever file or key names they came in
    signature: list[float]  # features of the test pattern, which show a changed computation
    widths: dict[str, int]  # the outputs that the network can give
    image_size: int | None = None
    layer: str | None = None
    checkpoint: str | None = None
    checkpoint_hash: str | None = None
    graph: str | None = None  # hash of the int8 graph, if features come from one
    trained: bool = False  # trained here, so that only a probe holds these weights
    revision: str | None = None  # the hub commit that the weights came from
    logits_layer: str | None = None  # the linear layer that gives `logits`, if more follows it
    own_framing: list[Any] | None = None  # the model's own `mode`, `resize` and `size`
    classes: list[str] | None = None  # of `logits`, in order, if that classifier was trained here
    # A `FeatureHead` on the backbone. Then `widths` and `classes` are the head's, and the other
    # fields are still the frozen backbone's.
    head: dict[str, Any] | None = None

    def to_json(self) -> dict[str, Any]:
        return json.loads(self._text)

    @cached_property
    def _text(self) -> str:  # Cached, as a service needs it at every request.
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "BackboneSpec":
        try:
            return cls(**{**stored, "preprocessing": Preprocessing(**stored["preprocessing"])})
        except (KeyError, TypeError, ValueError) as error:
            raise TauProbeError("The stored description of the backbone is damaged.") from error

    def in_floats(self) -> "BackboneSpec":
        """The same backbone before int8 quantisation."""
        return replace(self, graph=None)

    @property
    def frozen(self) -> "BackboneSpec":
        """The backbone under the head, if there is one."""
        if self.head is None:
            return self
        return replace(self, widths=self.head["frozen_widths"], classes=None, head=None)

    def with_head_of(self, other: "BackboneSpec") -> "BackboneSpec":
        """This frozen backbone under the head that `other` has, if any."""
        if other.head is None:
            return self
        head = other.head | {"frozen_widths": self.widths}
        return replace(self, widths=other.widths, classes=other.classes, head=head)

    @property
    def head_weights(self) -> str | None:
        return None if self.head is None else self.head["weights"]

    @property
    def was_trained_here(self) -> bool:
        """Whether `train` or `scal` made any of its weights."""
        return self.trained or self.head is not None

    def as_its_model_sees(self) -> "BackboneSpec":
        """The same backbone, with the resize and crop that the model came with, if known.

        A head keeps those that it was trained on.
        """
        if self.own_framing is None or self.head or self.preprocessing.mode == "area":
            return self
        mode, height, width, rows, columns = self.own_framing
        size = self.preprocessing.size
        resize = (height * size[0] // rows, width * size[1] // columns)
        own = replace(self.preprocessing, mode=mode, resize=resize)
        return replace(self, preprocessing=own)

    @property
    def title(self) -> str:
        if self.head is not None:
            return f"{self.frozen.title}+{self.head['objective']} head"
        if not self.name:
            return "a module passed from Python"
        return self.name if self.library == "timm" else f"{self.library}:{self.name}"

    @property
    def fingerprint(self) -> str:
        """A hash of all that decides the features. It keys the feature cache."""
        inputs = asdict(self.preprocessing)
        if inputs["channels"] == "rgb":  # Caches and Ray's parts were keyed without this field.
            del inputs["channels"]
        parts = [self.title, self.weights, inputs, self.layer, self.graph]
        if self.logits_layer is not None:
            parts.append(self.logits_layer)
        if self.head is not None:
            parts.append(self.head_weights)
        # A user's module has no name to tell two forward methods apart.
        behaviour = None if self.name else self.signature
        return hashlib.sha256(json.dumps([parts, behaviour]).encode()).hexdigest()

    def differs_from(self, other: "BackboneSpec") -> str | None:
        """What keeps the two backbones' features from being compared, if anything.

        The framing, window and bands are not compared here: `encode.compatibility` does that.
        """
        if self.weights != other.weights:
            return "other weights"
        if self.head_weights != other.head_weights:
            return "another trained head"
        if _network_input(self.preprocessing) != _network_input(other.preprocessing):
            return "another image size or preprocessing"
        if self.graph != other.graph:
            return "other quantisation"
        ours, theirs = np.array(self.signature), np.array(other.signature)
        if self.widths["features"] != other.widths["features"]:
            return OTHER_OUTPUTS
        if self.logits_layer != other.logits_layer:
            return OTHER_OUTPUTS
        if np.linalg.norm(ours - theirs) > _SIGNATURE_TOLERANCE * np.linalg.norm(ours):
            return OTHER_OUTPUTS
        return None


def with_fallback(wanted: frozenset[str], available: Collection[str]) -> frozenset[str]:
    """The outputs to ask for: `stages` stands in for `layers` where that is not available."""
    if "layers" in wanted and "layers" not in available:
        return wanted | {"stages"}
    return wanted


def _network_input(settings: Preprocessing) -> tuple[object, ...]:
    return settings.size, settings.mean, settings.std, settings.interpolation, settings.channels
