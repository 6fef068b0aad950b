"""The zoo: backbone aliases and training recipes, stored as TOML."""

import tomllib
from importlib import resources
from typing import Any


def aliases() -> dict[str, dict[str, str]]:
    return _read("backbones.toml")


def recipes() -> dict[str, dict[str, Any]]:
    files = sorted(file.name for file in resources.files("tau_probe_zoo").iterdir())
    names = [name for name in files if name.endswith(".toml") and name != "backbones.toml"]
    return {name.removesuffix(".toml"): _read(name) for name in names}


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((resources.files("tau_probe_zoo") / name).read_text(encoding="utf-8"))
