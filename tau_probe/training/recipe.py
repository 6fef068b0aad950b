"""Every setting of a training or active learning run, in one flat record."""

import difflib
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)
from pydantic.dataclasses import dataclass

from tau_probe.core.errors import TauProbeError, brief
from tau_probe.core.files import PathLike
from tau_probe.core.zoo import recipes

Share = Annotated[float, Field(ge=0, lt=1)]
Augmentation = Literal["", "crop", "crop-grey", "simclr", "simclr-sharp"]
Setting = str | int | float | bool | None


@dataclass(frozen=True, config=ConfigDict(strict=True))
class Recipe:
    about: str = ""
    objective: str = "supcon"
    scorer: str = ""  # empty: the objective's own
    withhold: Share = 0.1  # the share of images kept from training, to calibrate on

    frozen: bool = False  # train only a head, on the backbone's features
    head_width: PositiveInt = 256
    views: NonNegativeInt = 2  # augmented views of each image, embedded once, that a head sees

    backbone: str = ""  # empty: the default one if it is frozen, or else a ResNet-18 from scratch
    width: PositiveInt = 64
    image_size: NonNegativeInt = 0  # 0: 32 from scratch, or the backbone's own
    dropout: Share = 0.0
    projection: PositiveInt = 128
    head_batchnorm: bool = True

    epochs: PositiveInt = 100
    min_steps: NonNegativeInt = 0  # A small set trains for more epochs, until it has made these.
    batch_size: Annotated[int, Field(ge=2)] = 64
    optimiser: Literal["sgd", "lars-adam"] = "sgd"
    learning_rate: NonNegativeFloat = 0.0  # 0: 0.05 from scratch, 0.002 from a backbone
    weight_decay: NonNegativeFloat = 5e-4
    schedule: Literal["cosine", "step"] = "cosine"
    warmup: Share = 0.05  # a share of the steps
    compile: bool | None = None  # None: for a long run on one CUDA device

    augment: Augmentation = ""  # empty: the objective's own
    flip: bool = True
    temperature: Annotated[float, Field(ge=1e-3)] = 0.1
    min_temperature: Annotated[float, Field(ge=1e-3)] = 0.1  # the floor of a learned temperature
    anchor: NonNegativeFloat = 0.0  # how firmly learned ones are held around `temperature`
    queue: PositiveInt = 4096
    key_momentum: Share = 0.99

    strategy: str = "featuresim"
    rounds: PositiveInt = 10
    budget: PositiveInt = 100
    subset: PositiveInt = 10_000
    warm_start: bool = False
    imbalance: Annotated[float, Field(ge=1)] = 1.0
    bald_passes: Annotated[int, Field(ge=2)] = 50
    shift_images: PositiveInt = 500

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def check_names(settings: Mapping[str, Any]) -> None:
    known = [field.name for field in fields(Recipe)]
    if unknown := next((name for name in settings if name not in known), None):
        close = difflib.get_close_matches(unknown, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(known)}."
        raise TauProbeError(f"Unknown recipe setting {unknown!r}. {hint}")


def resolve(recipe: PathLike | None, overrides: Mapping[str, Any]) -> Recipe:
    """A zoo recipe or a TOML file, with the overrides that are not None laid over it."""
    given = {name: value for name, value in overrides.items() if value is not None}
    # `width` is the built-in ResNet's, so to give it and no backbone is to ask for that network.
    is_frozen = given.get("frozen", "backbone" in given or "width" not in given)
    values = _read(str(recipe or ("frozen" if is_frozen else "scratch")))
    if "epochs" in given:
        values.pop("min_steps", None)
    return recipe_of(values | given)


def recipe_of(values: Mapping[str, Any]) -> Recipe:
    """These settings, checked. Any that are missing take the defaults above."""
    check_names(values)
    try:
        return Recipe(**values)
    except ValidationError as error:
        first = error.errors()[0]
        name, rule = str(first["loc"][0]), first["msg"].removeprefix("Input ")
        raise TauProbeError(f"The setting {name} {rule}, not {values[name]!r}.") from error


def names_objective(recipe: PathLike | None) -> bool:
    """Whether the recipe sets `objective` itself."""
    return recipe is not None and "objective" in _read(str(recipe))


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
