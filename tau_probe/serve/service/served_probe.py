"""One revision of a probe, warm, with the drift of the traffic that it has scored."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from tau_probe.backbones.backbone import test_pattern
from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, require
from tau_probe.core.patches import PATCHES
from tau_probe.detect.diagnostics import warn_of
from tau_probe.detect.patches.maps import Heat
from tau_probe.encode.encoder import Encoder
from tau_probe.encode.reader import Reader
from tau_probe.jobs.score_rows import ScoreRows
from tau_probe.probe.probe import Probe, scored_chunks
from .settings import ServiceSettings
from .traffic_drift import TrafficDrift

_FINGERPRINT_DIGITS = 16
_JSON_CELLS = ("prediction_set", "probabilities", "box")  # text in a table, and values in a reply


@dataclass(frozen=True)
class Answer:
    row: dict[str, Any]  # the columns of scores.csv
    abstains: bool
    heat: Heat | None
    served: "ServedProbe"  # A swap may have come since.


class ServedProbe:
    """`earlier` is the one that it will replace, whose network it shares if that is the same."""

    def __init__(
        self, probe: Probe, folder: Path, settings: ServiceSettings, earlier: "ServedProbe | None"
    ) -> None:
        if probe.encoder is None:
            raise TauProbeError(
                f"The probe at {folder} was fitted on features, so it has no backbone to read "
                "images with. Fit one on images."
            )
        require(
            probe.classes or not settings.probabilities,
            f"{argument('probabilities')} needs a probe with classes.",
        )
        encoder = probe.encoder
        if earlier is not None and _are_alike(earlier.encoder, encoder):
            earlier.encoder.bundle = encoder.bundle  # A save may have removed the earlier one.
            probe.encoder = encoder = earlier.encoder
        self.probe = probe
        self.encoder: Encoder = encoder
        self.fingerprint = fingerprint_of(probe)
        self.batch_size = encoder.runtime.batch_for(encoder.spec.preprocessing)
        self.drift = TrafficDrift(probe, settings.drift_window, settings.stream_interval)
        self._rows = ScoreRows(probe.detector, folder.parent, settings.probabilities)
        self._reads_patches = PATCHES in probe.detector.model.widths
        self._warm_up()
        calibration = probe.detector.calibration
        warn_of(calibration.flag_diagnostics() + calibration.rate_diagnostics())

    def _warm_up(self) -> None:
        pattern = test_pattern(self.encoder.spec.preprocessing)
        if not self._reads_patches:  # Only torch gives patches, so those need no graph.
            self.encoder.build_graph()
            # A batch with an image for each core runs in another session than one image does.
            for size in {1, min(self.batch_size, torch.get_num_threads())}:
                self.encoder.runner()(pattern.repeat(size, 1, 1, 1))
        self.score([Image.fromarray(pattern[0].numpy())])

    def runtime(self) -> str:
        return self.encoder.description(patches=self._reads_patches)

    def score(self, images: list[bytes] | list[Image.Image]) -> list[Answer]:
        """As `score` does. An image that cannot be read has its reason in the row's `error`."""
        answers = []
        reader = Reader(images, labelled=False, warm_up=False)
        for chunk, scores in scored_chunks(self.probe, reader):
            for record, heat in zip(self._rows(chunk, scores), scores.heat, strict=True):
                row = {name: record.get(name) for name in self._rows.columns}
                row |= {name: json.loads(cell) for name in _JSON_CELLS if (cell := row.get(name))}
                answers.append(Answer(row, record["abstain"], heat, self))
        return answers


def fingerprint_of(probe: Probe) -> str:
    """The start of the checksum in `probe.json`, which covers all of a saved probe."""
    assert probe.revision is not None
    return probe.revision.checksum[:_FINGERPRINT_DIGITS]


def _are_alike(one: Encoder, other: Encoder) -> bool:
    """A spec holds the hashes of the weights, and of any head or int8 graph."""
    return one.spec.to_json() == other.spec.to_json() and one.runtime == other.runtime
