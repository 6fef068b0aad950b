"""Every setting of a training or active learning run, in one flat record."""

import difflib
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from tau_probe.core.catalogue import recipes
from tau_probe.core.errors import TauProbeError, brief
from tau_probe.core.files import PathLike


@dataclass(frozen=True)
class Recipe:
    about: str = ""
    objective: str = "supcon"
    scorer: str = ""  # empty: the objective's own
    withhold: float = 0.1  # the share of images kept from training, to calibrate on

    backbone: str = ""  # empty: a ResNet-18 from scratch
    width: int = 64
    image_size: int = 0  # 0: 32 from scratch, or the backbone's own
    dropout: float = 0.0
    projection: int = 128
    head_batchnorm: bool = True

    epochs: int = 100
    batch_size: int = 64
    optimiser: str = "sgd"
    learning_rate: float = 0.0  # 0: 0.05 from scratch, 0.002 from a backbone
    weight_decay: float = 5e-4
    schedule: str = "cosine"
    warmup: float = 0.05  # a share of the steps
    compile: bool = False

    augment: str = ""  # empty: the objective's own
    flip: bool = True
    temperature: float = 0.1
    min_temperature: float = 0.1  # the floor of a learned temperature
    queue: int = 4096
    key_momentum: float = 0.99

    strategy: str = "featuresim"
    rounds: int = 10
    budget: int = 100
    subset: int = 10_000
    warm_start: bool = False
    imbalance: float = 1.0
    bald_passes: int = 50
    shift_images: int = 500

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            _require(
                self,
                name,
                getattr(self, name) in allowed,
                f"one of {', '.join(filter(None, allowed))}",
            )
        for name, least in _LEAST.items():
            _require(self, name, getattr(self, name) >= least, f"at least {least}")
        for name in ("withhold", "dropout", "warmup", "key_momentum"):
            _require(self, name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


_KINDS: dict[str, type] = {field.name: type(field.default) for field in fields(Recipe)}
_CHOICES = {
    "optimiser": ("sgd", "lars-adam"),
    "schedule": ("cosine", "step"),
    "augment": ("", "crop", "crop-grey", "simclr", "simclr-sharp"),
}
_LEAST = {
    **dict.fromkeys(("width", "projection", "epochs", "queue", "rounds", "budget", "subset"), 1),
    **dict.fromkeys(("image_size", "learning_rate", "weight_decay"), 0),
    **dict.fromkeys(("temperature", "min_temperature"), 1e-3),
    **{"batch_size": 2, "bald_passes": 2, "imbalance": 1, "shift_images": 1},
}


def _require(recipe: Recipe, name: str, holds: bool, expected: str) -> None:
    if not holds:
        raise TauProbeError(
            f"The setting {name} must be {expected}, not {getattr(recipe, name)!r}."
        )


def check_names(settings: Mapping[str, Any]) -> None:
    if unknown := next((name for name in settings if name not in _KINDS), None):
        close = difflib.get_close_matches(unknown, _KINDS, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(_KINDS)}."
        raise TauProbeError(f"Unknown recipe setting {unknown!r}. {hint}")


def resolve(recipe: PathLike | None, overrides: Mapping[str, Any]) -> Recipe:
    """A zoo recipe or a TOML file, with the overrides that are not None laid over it."""
    values = {} if recipe is None else _read(str(recipe))
    values |= {name: value for name, value in overrides.items() if value is not None}
    check_names(values)
    for name, value in values.items():
        if type(value) is not _KINDS[name] and (_KINDS[name], type(value)) != (float, int):
            raise TauProbeError(
                f"The setting {name} takes a {_KINDS[name].__name__}, not {value!r}."
            )
    return Recipe(**{name: _KINDS[name](value) for name, value in values.items()})


def _read(name: str) -> dict[str, Any]:
    if name in (known := recipes()):
        return known[name]
    if not Path(name).is_file():
        raise TauProbeError(
            f"Unknown recipe {name!r}. Give a TOML file or one of {', '.join(known)}."
        )
    try:
        return tomllib.loads(Path(name).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise TauProbeError(f"Cannot read {name}: {brief(error)}.") from error
