"""The probe folder: `probe.json`, and the JSON and safetensors files that it names by hash.

No two contents share a file name, so a new probe is written beside the old one
and takes over when `probe.json` is replaced. At no moment does the folder hold half of each.
Every save goes through `write`, which applies the rules in `replacement`.
"""

import hashlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from tau_probe.backbones.feature_head import FeatureHead
from tau_probe.backbones.spec import BackboneSpec
from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, brief, require
from tau_probe.core.files import (
    PathLike,
    can_write_in,
    check_writable,
    expanded,
    file_hash,
    remove,
    replacing,
)
from tau_probe.data.tables.paths import PathWriter, locate
from tau_probe.detect.detector import Detector
from tau_probe.detect.model import FitSummary
from tau_probe.detect.scorers import Scorer
from . import detector_format, kept_images, replacement
from .migrations.v1 import from_version_1
from .migrations.v2 import from_version_2
from .replacement import Learned, Weights

FORMAT, VERSION = "tau-probe", 3
MANIFEST = "probe.json"
_OUR_PART = re.compile(
    r"(state|images|graph|head|backbone)-[0-9a-f]{16}(\.safetensors|\.json|\.onnx)?"
)
_PASSING_FILE = re.compile(r"\..*\.(partial|lock)")  # of another save, or its `check_writable`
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
    head: FeatureHead | None = None
    precision: str | None = None  # that it was fitted in, if known


@dataclass(frozen=True)
class Revision:
    """Which probe a folder held when it was read or written."""

    folder: Path  # resolved
    checksum: str


@dataclass(frozen=True)
class Written:
    revision: Revision
    bundle: Path | None  # where the backbone's weights now are, if they were stored
    notice: str  # where the earlier probe was kept and why, if it was


@dataclass(frozen=True)
class _Present:
    """The probe that a save would replace."""

    revision: Revision
    manifest: Manifest
    learned: Learned
    weights: Weights

    @property
    def is_as_trained(self) -> bool:
        """Whether nothing was added since training wrote it."""
        state = self.manifest["parts"]["state"]["sha256"]
        return self.manifest.get("training", {}).get("state") == state


def is_probe(folder: PathLike) -> bool:
    return (expanded(folder) / MANIFEST).is_file()


def check_destination(folder: PathLike) -> None:
    folder = expanded(folder)
    check_writable(folder, folder=True)
    others = (each for each in folder.glob("*") if not _PASSING_FILE.fullmatch(each.name))
    if any(others) and not _is_ours(folder):
        raise TauProbeError(f"{folder} exists and is not a probe, so it is kept. Choose another.")


def check_weights_kept(
    folder: PathLike, backbone: SavedBackbone | None = None, *, training: str | None = None
) -> None:
    """Fail now, before the work, if `write` would refuse to replace the folder's weights."""
    if present := _present(expanded(folder)):
        replacement.check_weights(expanded(folder), present.weights, _weights(backbone, training))


def check_updatable(folder: PathLike, detector: Detector) -> None:
    """Fail now, before the work, if `write` would refuse the update of the folder's detector."""
    replacement.check_not_forgotten(expanded(folder), _learned(detector))


def write(
    folder: PathLike,
    detector: Detector,
    backbone: SavedBackbone | None,
    save_weights: Callable[[Path], object] | None,
    *,
    loaded: Revision | None = None,
    training: str | None = None,
) -> Written:
    """`loaded` is where this probe came from. `training` is the key of the run that made it."""
    folder = expanded(folder)
    check_destination(folder)
    with _one_writer(folder):
        present, notice = _present(folder), ""
        weights = _weights(backbone, training)
        if present is not None:
            notice = _make_way(folder, present, _learned(detector), weights, loaded)
        elif is_probe(folder):
            kept = _keep_beside(folder, None)
            notice = f"The earlier probe is kept as {kept}, because it could not be read."
        # A new probe's folder appears whole. An existing one changes when its manifest does.
        in_place = is_probe(folder) or not can_write_in(folder.resolve().parent)
        with nullcontext(folder) if in_place else replacing(folder) as place:
            manifest = _write_parts(place, folder, detector, backbone)
            parts = manifest["parts"]
            if save_weights is not None:
                parts["backbone"] = _write_weights(place, save_weights, present)
            if training is not None:
                manifest["training"] = {"key": training, "state": parts["state"]["sha256"]}
            elif present and present.weights.training and present.weights.are_in(weights):
                manifest["training"] = present.manifest["training"]
            revision = Revision(folder.resolve(), checksum(manifest))
            with replacing(place / MANIFEST) as scratch:
                scratch.write_text(json.dumps(manifest | {"checksum": revision.checksum}, indent=1))
        current = {part["name"] for part in parts.values()}
        for stale in folder.iterdir():
            if _OUR_PART.fullmatch(stale.name) and stale.name not in current:
                remove(stale)
    bundle = (folder / parts["backbone"]["name"]).absolute() if "backbone" in parts else None
    return Written(revision, bundle, notice)


def _make_way(
    folder: Path, present: _Present, learned: Learned, weights: Weights, loaded: Revision | None
) -> str:
    """Refuse the save, or keep the present probe if it has what the new one lacks, and say so."""
    if loaded and loaded.folder == present.revision.folder and loaded != present.revision:
        raise TauProbeError(
            f"The probe at {folder} was saved again after this one was loaded from it, so it is "
            f"kept. Make this change again on that probe, or choose another {argument('out')}."
        )
    replacement.check_weights(folder, present.weights, weights)
    replacement.check_not_forgotten(folder, present.learned, learned)
    if present.weights.same_training(weights) and present.is_as_trained:
        return ""
    lost = replacement.losses(present.learned, learned, present.weights, weights)
    if not lost:
        return ""
    return replacement.kept_notice(folder, _keep_beside(folder, present.revision), lost)


def _keep_beside(folder: Path, revision: Revision | None) -> Path:
    """Copy the probe to `NAME-earlier-N`. There, its relative paths name the same files."""
    real = folder.resolve()
    parent = folder.parent if folder.parent.resolve() == real.parent else real.parent
    for number in itertools.count(1):
        kept = parent / f"{real.name}-earlier-{number}"
        if not os.path.lexists(kept):
            break
        if revision and _checksum_of(kept) == revision.checksum:
            return kept
    with replacing(kept) as scratch:
        scratch.mkdir()
        for part in folder.iterdir():
            if part.name == MANIFEST or _OUR_PART.fullmatch(part.name):
                copy = shutil.copytree if part.is_dir() else shutil.copyfile
                copy(part, scratch / part.name)
    return kept


def _checksum_of(folder: Path) -> str | None:
    with suppress(TauProbeError):
        return _reading(folder, lambda base, manifest, parts: checksum(manifest))
    return None


def _present(folder: Path) -> _Present | None:
    """None if there is no probe, or it cannot be read. No scorer is built, so none is needed."""

    def build(base: Path, manifest: Manifest, parts: Parts) -> _Present:
        revision = Revision(base.resolve(), checksum(manifest))
        images = kept_images.restored(*_contents(manifest, parts), base)
        described = manifest["detector"]
        summary = FitSummary(**{k: described["details"][k] for k in ("images", "left_out")})
        weights = Weights(
            BackboneSpec.from_json(manifest["backbone"]) if manifest["backbone"] else None,
            manifest["parts"].get("backbone", {}).get("sha256"),
            manifest.get("training", {}).get("key"),
        )
        learned = Learned.of(described["classes"], images, summary)
        return _Present(revision, manifest, learned, weights)

    with suppress(TauProbeError):
        return _reading(folder, build)
    return None


def _learned(detector: Detector) -> Learned:
    return Learned.of(detector.classes, detector.model.fitted_images, detector.model.summary)


def _weights(backbone: SavedBackbone | None, training: str | None) -> Weights:
    if backbone is None:
        return Weights(training=training)
    bundle = backbone.bundle
    return Weights(backbone.spec, _part_hash(bundle) if bundle else None, training)


@contextmanager
def _one_writer(folder: Path) -> Iterator[None]:
    """Two saves at once would each remove the other's parts."""
    from filelock import FileLock

    real = folder.resolve()
    real.parent.mkdir(parents=True, exist_ok=True)
    place = real.parent if can_write_in(real.parent) else real
    with FileLock(place / f".{real.name}.lock"):
        yield


def read(
    folder: PathLike, scorers: Iterable[type[Scorer]] = ()
) -> tuple[Detector, SavedBackbone | None, Revision]:
    def whole(
        base: Path, manifest: Manifest, parts: Parts
    ) -> tuple[Detector, SavedBackbone | None, Revision]:
        revision = Revision(base.resolve(), checksum(manifest))
        tensors, images = _contents(manifest, parts)
        detector = detector_format.rebuild(manifest["detector"], tensors, scorers)
        detector.model.fitted_images = kept_images.restored(tensors, images, base)
        return detector, _backbone(base, manifest, parts), revision

    return _reading(folder, whole)


def _contents(manifest: Manifest, parts: Parts) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the images' rows. They and `manifest` are migrated to today's format."""
    tensors = load(parts["state"].read_bytes())
    images = json.loads(parts["images"].read_bytes())
    if manifest["version"] == 1:
        from_version_1(manifest, tensors, images)
    if manifest["version"] <= 2:
        from_version_2(manifest, tensors, images)
    return tensors, images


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
    head = FeatureHead.restored(spec, load(parts["head"].read_bytes())) if "head" in parts else None
    return SavedBackbone(spec, parts.get("backbone"), graph, head, precision)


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


def _write_parts(
    folder: Path, final: Path, detector: Detector, backbone: SavedBackbone | None
) -> Manifest:
    described, relative = detector_format.describe(detector), PathWriter(final)
    tensors, images = kept_images.stored(detector.model.fitted_images, final)
    tensors |= detector_format.tensors_of(detector)
    copies = {name: value.cpu().contiguous().clone() for name, value in tensors.items()}
    contents = {"state.safetensors": save(copies), "images.json": json.dumps(images).encode()}
    if backbone and backbone.graph:
        contents["graph.onnx"] = backbone.graph
    if backbone and backbone.head:
        contents["head.safetensors"] = save(backbone.head.state_dict())
    parts = {}
    for name, content in contents.items():
        role, suffix = os.path.splitext(name)
        digest = hashlib.sha256(content).hexdigest()
        parts[role] = {"name": f"{role}-{digest[:16]}{suffix}", "sha256": digest}
        with replacing(folder / parts[role]["name"]) as scratch:
            scratch.write_bytes(content)
    spec = backbone.spec if backbone else None
    if spec is not None and spec.checkpoint:
        spec = replace(spec, checkpoint=relative(spec.checkpoint))
    return {
        "format": FORMAT,
        "version": VERSION,
        "backbone": spec.to_json() if spec else None,
        "detector": described,
        "parts": parts,
    }


def _write_weights(
    folder: Path, save_weights: Callable[[Path], object], present: _Present | None
) -> dict[str, str]:
    """Equal weights keep their name, as a loaded probe reads them only at its first image."""
    staged = folder / f"backbone-{os.urandom(8).hex()}"  # The next save removes any that is left.
    with replacing(staged) as scratch:
        save_weights(scratch)
        digest = _part_hash(scratch)
    if present and present.weights.bundle == digest:
        return present.manifest["parts"]["backbone"]
    named = folder / f"backbone-{digest[:16]}"
    remove(named)  # A killed save left it, or it is damaged.
    staged.rename(named)
    return {"name": named.name, "sha256": digest}
