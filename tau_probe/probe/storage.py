"""The probe folder: `probe.json`, and the JSON and safetensors files that it names by hash.

No two contents share a file name, so a new probe is written beside the old one
and takes over when `probe.json` is replaced. At no moment does the folder hold half of each.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from tau_probe.backbones.spec import BackboneSpec
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError, brief
from tau_probe.core.files import PathLike, check_writable, file_hash, remove, replacing
from tau_probe.data.table_paths import PathWriter, locate
from tau_probe.detect.detector import PROBABILITIES, Head
from tau_probe.detect.known_images import Memory
from tau_probe.detect.state import State, check_alpha

FORMAT, VERSION = "tau-probe", 1
MANIFEST = "probe.json"
_OUR_PART = re.compile(r"(state|images|graph|backbone)-[0-9a-f]{16}(\.safetensors|\.json|\.onnx)?")
_SAFE_SUFFIXES = (".json", ".safetensors")
_MAX_MANIFEST_BYTES = 64 << 20


@dataclass(frozen=True)
class Stored:
    state: State
    spec: BackboneSpec | None
    bundle: Path | None = None
    graph: bytes | None = None


def is_probe(folder: PathLike) -> bool:
    return (Path(folder) / MANIFEST).is_file()


def check_destination(folder: PathLike) -> None:
    folder = Path(folder)
    check_writable(folder, folder=True)
    if folder.exists() and any(folder.iterdir()) and not _is_ours(folder):
        raise TauProbeError(f"{folder} exists and is not a probe, so it is kept. Choose another.")


def write(
    folder: PathLike, stored: Stored, save_backbone: Callable[[Path], None] | None
) -> Path | None:
    """Return where the backbone's weights now are, if they were stored."""
    folder = Path(folder)
    check_destination(folder)
    if is_probe(folder):
        current = _write_into(folder, folder, stored, save_backbone)
        for stale in folder.iterdir():
            if _OUR_PART.fullmatch(stale.name) and stale.name not in current.values():
                remove(stale)
    else:
        with replacing(folder) as scratch:
            current = _write_into(scratch, folder, stored, save_backbone)
    return (folder / current["backbone"]).absolute() if "backbone" in current else None


def read(folder: PathLike) -> Stored:
    folder = Path(folder)
    if not is_probe(folder):
        raise TauProbeError(f"There is no probe at {folder}. Make one with `tau-probe fit`.")
    try:
        manifest = _read_manifest(folder)
        if manifest["version"] > VERSION:
            raise TauProbeError(
                f"{folder} has probe format {manifest['version']}, and this tau-probe reads up to "
                f"{VERSION}. Upgrade tau-probe."
            )
        if manifest.pop("checksum") != _checksum(manifest):
            raise ValueError(f"{MANIFEST} was edited")
        return _rebuild(folder, manifest)
    except KeyError as error:
        raise TauProbeError(
            f"The probe at {folder} is damaged, or from a newer tau-probe: {error} is missing or "
            "unknown. Upgrade, restore it or fit again."
        ) from error
    except (
        OSError,
        ValueError,
        TypeError,
        AttributeError,
        RuntimeError,
        IndexError,
        SafetensorError,
    ) as error:
        raise TauProbeError(
            f"The probe at {folder} is damaged: {brief(error)}. Restore it or fit again."
        ) from error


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


def _checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _part_hash(path: Path) -> str:
    if path.is_file():
        return file_hash(path)
    files = sorted(path.iterdir())
    if strangers := [f.name for f in files if f.name != "trunk" and f.suffix not in _SAFE_SUFFIXES]:
        raise ValueError(f"{path.name} holds {strangers[0]}")
    return _checksum({file.name: _part_hash(file) for file in files})


def _write_into(
    folder: Path, final: Path, stored: Stored, save_backbone: Callable[[Path], None] | None
) -> dict[str, str]:
    state, sample, relative = stored.state, stored.state.memory.sample, PathWriter(final)
    tensors = {f"head.{name}": value for name, value in state.head.state_dict().items()}
    tensors |= {"memory.digests": state.memory.digests, "memory.features": sample.features}
    images = {
        "paths": list(map(relative, sample.paths)),
        "labels": sample.labels,
        "hashes": sample.hashes,
    }
    contents = {
        "state.safetensors": save({name: value.contiguous() for name, value in tensors.items()}),
        "images.json": json.dumps(images).encode(),
        **({"graph.onnx": stored.graph} if stored.graph else {}),
    }
    parts = {}
    for name, content in contents.items():
        role, suffix = os.path.splitext(name)
        digest = hashlib.sha256(content).hexdigest()
        parts[role] = {"name": f"{role}-{digest[:16]}{suffix}", "sha256": digest}
        with replacing(folder / parts[role]["name"]) as scratch:
            scratch.write_bytes(content)
    if save_backbone is not None:
        parts["backbone"] = _write_backbone(folder, save_backbone)
    spec = stored.spec
    if spec is not None and spec.checkpoint:
        spec = replace(spec, checkpoint=relative(spec.checkpoint))
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "backbone": spec and spec.to_json(),
        "classes": state.classes,
        "alpha": state.alpha,
        "widths": state.widths,
        "calibrated": state.calibrated,
        "head": state.head.settings(),
        "details": state.details,
        "parts": parts,
    }
    with replacing(folder / MANIFEST) as scratch:
        scratch.write_text(json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1))
    return {role: part["name"] for role, part in parts.items()}


def _write_backbone(folder: Path, save_backbone: Callable[[Path], None]) -> dict[str, str]:
    staged = folder / f"backbone-{os.urandom(8).hex()}"
    with replacing(staged) as scratch:
        save_backbone(scratch)
        return {"name": staged.name, "sha256": _part_hash(scratch)}


def copy_of(bundle: Path) -> Callable[[Path], None]:
    def copy(destination: Path) -> None:
        shutil.copytree(bundle, destination)

    return copy


def _rebuild(folder: Path, manifest: dict[str, Any]) -> Stored:
    parts = {}
    for role, part in manifest["parts"].items():
        if not _OUR_PART.fullmatch(part["name"]):
            raise ValueError(f"it names a file outside itself, {part['name']}")
        parts[role] = (folder / part["name"]).absolute()
        if not parts[role].exists() or _part_hash(parts[role]) != part["sha256"]:
            raise ValueError(f"{part['name']} is missing or has changed")
    tensors = load(parts["state"].read_bytes())
    head = Head.from_settings(manifest["head"])
    head.restore({name.removeprefix("head."): value for name, value in tensors.items()})
    images = json.loads(parts["images"].read_bytes())
    base = folder.absolute()
    paths = [path and locate(path, base, as_typed=False) for path in images["paths"]]
    sample = Embeddings(tensors["memory.features"], paths, images["labels"], images["hashes"])
    check_alpha(manifest["alpha"])
    state = State(
        head,
        [str(name) for name in manifest["classes"]],
        manifest["alpha"],
        {name: int(manifest["widths"][name]) for name in sorted(head.inputs)},
        str(manifest["calibrated"]),
        Memory(tensors["memory.digests"], sample),
        dict(manifest["details"]),
    )
    _check_shapes(state)
    spec = manifest["backbone"] and BackboneSpec.from_json(manifest["backbone"])
    if spec and spec.checkpoint:
        spec = replace(spec, checkpoint=locate(spec.checkpoint, base, as_typed=False))
    graph = parts["graph"].read_bytes() if "graph" in parts else None
    return Stored(state, spec, parts.get("backbone"), graph)


def _check_shapes(state: State) -> None:
    """Find now, not in the middle of a pool, that the tensors do not fit the description."""
    found = state.head({name: torch.ones(1, width) for name, width in state.widths.items()})
    predicted = found[PROBABILITIES].shape[1] if PROBABILITIES in found else 0
    calibration = state.head.calibration
    if predicted != len(state.classes) or calibration.shape[:-1] != found["scores"].shape[1:]:
        raise ValueError("its tensors do not match its description")
