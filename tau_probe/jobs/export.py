"""`export`: write the graph, and keep it only if it agrees with the probe on real images."""

import copy
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import resources
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.errors import ImageError, TauProbeError, import_extra, require
from tau_probe.core.files import PathLike, check_writable, replacing
from tau_probe.core.image_ref import ImageRef, is_url
from tau_probe.data.fetch import content_hash, read_content
from tau_probe.data.input_types import Images
from tau_probe.data.items import Item
from tau_probe.data.sources import Source
from tau_probe.encode.encoder import Encoder
from tau_probe.probe.probe import Probe
from tau_probe.runtime.engines import open_session
from tau_probe.runtime.onnx_graph import to_onnx, tracing
from tau_probe.runtime.settings import Runtime
from .export_graph import ProbeGraph
from .export_resize import graph_input

TOLERANCE = 0.1  # standard deviations of the known images' scores
_CONFIDENCE_TOLERANCE = 0.02
# How many images the graph is checked on. Each runs alone, at its own size.
_OWN_IMAGES = 8
_GIVEN_IMAGES = 64
_ANY = torch.export.Dim.DYNAMIC
_SHAPES = {"image": {0: _ANY, 1: _ANY, 2: _ANY}}

Loaded = Callable[[np.ndarray], dict[str, np.ndarray]]


def export(probe: Probe, out: PathLike, *, check: Images | None = None) -> dict[str, Any]:
    """Write `out`, an .onnx or .pt2 file. It is kept only if it agrees with the probe.

    Args:
        probe: One that was fitted on images.
        out: The file to write.
        check: The images to compare it on. The default is some fitted ones and two photos.

    Returns:
        How many `images` were compared, and the `largest_difference` in standard deviations.

    Examples:
        >>> export(probe, "probe.pt2", check="test/red")["largest_difference"] < 0.1
        True
    """
    write = {".onnx": _write_onnx, ".pt2": _write_pt2}.get(Path(out).suffix.lower())
    if write is None:
        raise TauProbeError(f"Cannot write {out}: export to an .onnx or .pt2 file.")
    check_writable(out)
    if probe.encoder is None:
        raise TauProbeError("This probe was fitted on features: there is no backbone to export.")
    if probe.encoder.spec.graph:
        raise TauProbeError("An int8 probe does not export. Fit one in another precision.")
    spec, backbone = probe.encoder.spec, probe.encoder.backbone()
    settings, detector = spec.preprocessing, copy.deepcopy(probe.detector).cpu()
    images = _real_images(probe, settings, check)
    # Those images have had their bands chosen, as a graph's input must.
    spec = replace(spec, preprocessing=replace(settings, bands=None))
    reference = Probe(Encoder(spec, Runtime("cpu", "fp32"), backbone=backbone), detector)
    described = {"classes": probe.classes, "alpha": probe.alpha, "window": settings.window}
    described |= {
        "bands": settings.bands,
        "coverage": detector.calibration.coverage,
        "max_error": detector.calibration.max_error,
    }
    metadata = {name: json.dumps(value) for name, value in described.items() if value is not None}
    # No two of its axes are equally long, so the exporter ties none to another.
    example = torch.from_numpy(graph_input(np.zeros((2, 67, 91, 3), np.uint8), settings))
    with replacing(out) as scratch:
        with tracing():
            run = write(ProbeGraph(backbone, settings, detector).eval(), example, metadata, scratch)
        largest = _compare(reference, lambda pixels: run(graph_input(pixels, settings)), images)
    return {"images": len(images), "largest_difference": largest}


def _write_onnx(
    graph: ProbeGraph, example: torch.Tensor, metadata: dict[str, str], path: Path
) -> Loaded:
    for module in ("onnxruntime", "onnxscript"):
        import_extra(module, "onnx", "Exporting to ONNX")
    model = to_onnx(graph, example, graph.outputs, _SHAPES)
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=value)
    path.write_bytes(model.SerializeToString())
    session = open_session(path.read_bytes(), "onnx")
    return lambda image: dict(zip(graph.outputs, session.run(None, {"image": image}), strict=True))


def _write_pt2(
    graph: ProbeGraph, example: torch.Tensor, metadata: dict[str, str], path: Path
) -> Loaded:
    program = torch.export.export(graph, (example,), dynamic_shapes=_SHAPES)
    torch.export.save(program, path, extra_files=metadata)
    module = torch.export.load(path).module()
    return lambda image: {k: v.detach().numpy() for k, v in module(torch.tensor(image)).items()}


def _real_images(
    probe: Probe, settings: Preprocessing, check: Images | None
) -> list[tuple[str, np.ndarray]]:
    """Those given; or some that the probe was fitted on, and scikit-learn's two photos."""
    if check is not None:
        wanted = [(item, "") for item in islice(Source(check, labelled=False), _GIVEN_IMAGES)]
    else:
        sample = probe.detector.model.fitted_images.sample
        rows = np.random.default_rng(0).permutation(len(sample))[:_OWN_IMAGES]
        wanted = [
            (Item(path), sample.hashes[row])
            for row in rows
            if (path := sample.paths[row]) and sample.hashes[row]
            if not (is_url(path) or ImageRef.parse(path).member)
        ]
        photos = resources.files("sklearn.datasets.images")
        wanted += [(Item(str(photos / name)), "") for name in ("china.jpg", "flower.jpg")]
    images = []
    for item, expected in wanted:
        with suppress(ImageError):
            if expected in ("", content_hash(content := read_content(item))):
                images.append((item.path, settings.decode(content, np.array)))
    require(images, f"There are no readable images in {check} to check the export on.")
    return images


def _compare(probe: Probe, loaded: Loaded, images: list[tuple[str, np.ndarray]]) -> float:
    calibration = probe.detector.calibration
    expected = probe.score([pixels for _, pixels in images], strict=True)
    known = calibration.scores[0].numpy() if calibration.size > 1 else expected.score
    spread, largest = max(float(known.std()), 1e-4), 0.0
    for row, (path, pixels) in enumerate(images):
        # The first goes in twice, which tries a batch too.
        found = {k: v[-1] for k, v in loaded(np.stack([pixels] * (1 if row else 2))).items()}
        difference = abs(float(found["score"] - expected.score[row])) / spread
        p_value = calibration.p_values(
            torch.tensor([found["score"]]), torch.tensor([found["label"]])
        )
        confidence = expected.confidence[row]
        agrees = {
            "score": difference <= TOLERANCE,
            "p_value": np.isclose(found["p_value"], float(p_value), equal_nan=True),
            "is_ood": found["is_ood"] == bool(calibration.flags(p_value)),
            "confidence": np.isclose(
                found["confidence"], confidence, 0, _CONFIDENCE_TOLERANCE, True
            ),
            # Only a near tie may go either way.
            "label": [*probe.classes, None][found["label"]] == expected.label[row]
            or confidence < 0.5 + _CONFIDENCE_TOLERANCE,
        }
        if "probabilities" in found:
            probabilities = torch.tensor(found["probabilities"])
            doubtful = found["confidence"] < calibration.least_confidence
            agrees |= {
                "probabilities": np.allclose(
                    probabilities, expected.probabilities[row], 0, _CONFIDENCE_TOLERANCE
                ),
                "prediction_set": np.array_equal(
                    found["prediction_set"],
                    calibration.sets(probabilities[None], torch.tensor([found["is_ood"]]))[0],
                ),
                "abstain": found["abstain"] == (found["is_ood"] or doubtful),
            }
        if wrong := [name for name, same in agrees.items() if not same]:
            raise TauProbeError(
                f"The exported graph's {' and '.join(wrong)} differ from the probe's on {path} "
                f"(the score by {difference:.2f} standard deviations), so nothing was written."
            )
        largest = max(largest, difference)
    return largest
