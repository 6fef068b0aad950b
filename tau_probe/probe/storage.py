"""The probe folder: `probe.json`, and the JSON and safetensors files that it names by hash.

No two contents share a file name, so a new probe is written beside the old one
and takes over when `probe.json` is replaced. At no moment does the folder hold half of each.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError
from safetensors.torch import load, save

from tau_probe.backbones.spec import BackboneSpec
from tau_probe.core.errors import TauProbeError, brief, require
from tau_probe.core.files import PathLike, check_writable, expanded, file_hash, remove, replacing
from tau_probe.data.tables.paths import PathWriter, locate
from tau_probe.detect.detector import Detector
from tau_probe.detect.scorers import Scorer
from . import detector_format, kept_images
from .migrations.v1 import from_version_1

FORMAT, VERSION = "tau-probe", 2
MANIFEST = "probe.json"
_OUR_PART = re.compile(r"(state|images|graph|backbone)-[0-9a-f]{16}(\.safetensors|\.json|\.onnx)?")
_SAFE_SUFFIXES = (".json", ".safetensors")
_DAMAGE = (
    OSError,
    ValueError,
    TypeError,
    AttributeError,
    RuntimeError,
    IndexError,
    SafetensorError,
)
_MAX_MANIFEST_BYTES = 64 << 20  # far above any real one, so that a wrong file is refused quickly

Manifest = dict[str, Any]
Parts = dict[str, Path]
Built = TypeVar("Built")


@dataclass(frozen=True)
class SavedBackbone:
    spec: BackboneSpec
    bundle: Path | None = None
    graph: bytes | None = None
    precision: str | None = None  # that it was fitted in, if known


def is_probe(folder: PathLike) -> bool:
    return (expanded(folder) / MANIFEST).is_file()


def check_destination(folder: PathLike) -> None:
    folder = expanded(folder)
    check_writable(folder, folder=True)
    if folder.exists() and any(folder.iterdir()) and not _is_ours(folder):
        raise TauProbeError(f"{folder} exists and is not a probe, so it is kept. Choose another.")


def write(
    folder: PathLike,
    detector: Detector,
    backbone: SavedBackbone | None,
    save_weights: Callable[[Path], object] | None,
) -> Path | None:
    """Return where the backbone's weights now are, if they were stored."""
    folder = expanded(folder)
    check_destination(folder)
    with _one_writer(folder):
        # A new probe's folder appears whole. An existing one changes when its manifest does.
        destination = nullcontext(folder) if is_probe(folder) else replacing(folder)
        with destination as place:
            current = _write_into(place, folder, detector, backbone, save_weights)
        for stale in folder.iterdir():
            if _OUR_PART.fullmatch(stale.name) and stale.name not in current.values():
                remove(stale)
    return (folder / current["backbone"]).absolute() if "backbone" in current else None


@contextmanager
def _one_writer(folder: Path) -> Iterator[None]:
    """Two saves at once would each remove the other's parts."""
    from filelock import FileLock

    real = folder.resolve()
    real.parent.mkdir(parents=True, exist_ok=True)
    place = real.parent if os.access(real.parent, os.W_OK) else real
    with FileLock(place / f".{real.name}.lock"):
        yield


def read(
    folder: PathLike, scorers: Iterable[type[Scorer]] = ()
) -> tuple[Detector, SavedBackbone | None]:
    def whole(
        base: Path, manifest: Manifest, parts: Parts
    ) -> tuple[Detector, SavedBackbone | None]:
        tensors = load(parts["state"].read_bytes())
        images = json.loads(parts["images"].read_bytes())
        if manifest["version"] == 1:
            from_version_1(manifest, tensors, images)
        detector = detector_format.rebuild(manifest["detector"], tensors, scorers)
        detector.model.fitted_images = kept_images.restored(tensors, images, base)
        return detector, _backbone(base, manifest, parts)

    return _reading(folder, whole)


def read_backbone(folder: PathLike) -> SavedBackbone | None:
    return _reading(folder, _backbone)


def read_description(folder: PathLike) -> dict[str, Any]:
    """The detector's description, with its `classes` and `widths`."""
    return _reading(folder, lambda base, manifest, parts: manifest.get("detector", manifest))


def _backbone(base: Path, manifest: Manifest, parts: Parts) -> SavedBackbone | None:
    if not manifest["backbone"]:
        return None
    spec = BackboneSpec.from_json(manifest["backbone"])
    if spec.checkpoint:
        spec = replace(spec, checkpoint=locate(spec.checkpoint, base, as_typed=False))
    graph = parts["graph"].read_bytes() if "graph" in parts else None
    precision = manifest.get("detector", manifest)["details"].get("precision")
    return SavedBackbone(spec, parts.get("backbone"), graph, precision)


def _reading(folder: PathLike, build: Callable[[Path, Manifest, Parts], Built]) -> Built:
    """A reader takes no lock, so needs no write access. If a save overtakes it, it starts again."""
    folder = expanded(folder)
    require(is_probe(folder), f"There is no probe at {folder}. Make one with `tau-probe fit`.")
    while True:
        before = _file_version(folder)
        try:
            manifest = _read_manifest(folder)
            require(
                manifest["version"] <= VERSION,
                f"{folder} has probe format {manifest['version']}, and this tau-probe reads up to "
                f"{VERSION}. Upgrade tau-probe.",
            )
            if manifest.pop("checksum") != checksum(manifest):
                raise ValueError(f"{MANIFEST} was edited")
            parts = {role: _checked(folder, **part) for role, part in manifest["parts"].items()}
            return build(folder.absolute(), manifest, parts)
        except KeyError as error:
            raise TauProbeError(
                f"The probe at {folder} is damaged, or from a newer tau-probe: {error} is missing "
                "or unknown. Upgrade, restore it or fit again."
            ) from error
        except _DAMAGE as error:
            if _file_version(folder) == before:
                raise TauProbeError(
                    f"The probe at {folder} is damaged: {brief(error)}. Restore it or fit again."
                ) from error


def _file_version(folder: Path) -> tuple[int, int]:
    found = (folder / MANIFEST).stat()
    return found.st_ino, found.st_mtime_ns


def _checked(folder: Path, name: str, sha256: str) -> Path:
    if not _OUR_PART.fullmatch(name):
        raise ValueError(f"it names a file outside itself, {name}")
    if not (folder / name).exists() or _part_hash(folder / name) != sha256:
        raise ValueError(f"{name} is missing or has changed")
    return (folder / name).absolute()


def _is_ours(folder: Path) -> bool:
    """A damaged probe still counts, so that fitting again can replace it."""
    if not is_probe(folder):
        return False
    try:
        _read_manifest(folder)
    except (OSError, ValueError):
        return any(_OUR_PART.fullmatch(part.name) for part in folder.iterdir())
    return True


def _read_manifest(folder: Path) -> dict[str, Any]:
    with open(folder / MANIFEST, "rb") as file:
        manifest = json.loads(file.read(_MAX_MANIFEST_BYTES))
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{MANIFEST} does not describe a probe")
    return manifest


def checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _part_hash(path: Path) -> str:
    if path.is_file():
        return file_hash(path)
    files = sorted(path.iterdir())
    if unsafe := [f.name for f in files if f.name != "trunk" and f.suffix not in _SAFE_SUFFIXES]:
        raise ValueError(f"{path.name} holds {unsafe[0]}")
    return checksum({file.name: _part_hash(file) for file in files})


def _write_into(
    folder: Path,
    final: Path,
    detector: Detector,
    backbone: SavedBackbone | None,
    save_weights: Callable[[Path], object] | None,
) -> dict[str, str]:
    described, relative = detector_format.describe(detector), PathWriter(final)
    tensors, images = kept_images.stored(detector.model.fitted_images, final)
    tensors |= detector_format.tensors_of(detector)
    copies = {name: value.cpu().contiguous().clone() for name, value in tensors.items()}
    contents = {"state.safetensors": save(copies), "images.json": json.dumps(images).encode()}
    if backbone and backbone.graph:
        contents["graph.onnx"] = backbone.graph
    parts = {}
    for name, content in contents.items():
        role, suffix = os.path.splitext(name)
        digest = hashlib.sha256(content).hexdigest()
        parts[role] = {"name": f"{role}-{digest[:16]}{suffix}", "sha256": digest}
        with replacing(folder / parts[role]["name"]) as scratch:
            scratch.write_bytes(content)
    if save_weights is not None:
        staged = folder / f"backbone-{os.urandom(8).hex()}"
        with replacing(staged) as scratch:
            save_weights(scratch)
            parts["backbone"] = {"name": staged.name, "sha256": _part_hash(scratch)}
    spec = backbone.spec if backbone else None
    if spec is not None and spec.checkpoint:
        spec = replace(spec, checkpoint=relative(spec.checkpoint))
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "backbone": spec.to_json() if spec else None,
        "detector": described,
        "parts": parts,
    }
    with replacing(folder / MANIFEST) as scratch:
        scratch.write_text(json.dumps({**manifest, "checksum": checksum(manifest)}, indent=1))
    return {role: part["name"] for role, part in parts.items()}
