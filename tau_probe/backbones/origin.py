"""Where a named backbone's weights come from."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .network import Network


@dataclass(frozen=True)
class Origin:
    name: str
    checkpoint: str | None = None
    image_size: int | None = None
    revision: str | None = None  # a commit on the model hub
    stored: bool = False  # whether the name comes from a probe, and so must not be rewritten
    weights: str | None = None  # a probe's hash, which says which network of a checkpoint it took


class Loaded(NamedTuple):
    network: Network
    name: str  # resolved, with its tag
    revision: str | None = None


def cached_revision(repository: str, file: str) -> str | None:
    """The commit that the hub's client has just fetched `file` from."""
    from huggingface_hub import try_to_load_from_cache

    name, _, revision = repository.partition("@")
    path = try_to_load_from_cache(name, file, revision=revision or None)
    return Path(path).parent.name if isinstance(path, str) else None
