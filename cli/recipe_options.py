"""The options that `train` and `scal` share."""

import os
import tomllib
from typing import Annotated, Any

import typer

from . import options as o

_PANEL = "Recipe"
Count = Annotated[int | None, typer.Option(min=1, rich_help_panel=_PANEL)]


def recipe_option(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=_PANEL)


def training(
    calibration: o.Calibration = None,
    alpha: o.Alpha = 0.05,
    report: o.Report = None,
    root: o.Root = None,
    fps: o.Fps = None,
    recipe: Annotated[
        str | None, recipe_option("A name from `zoo`, or a TOML file. The default is frozen.")
    ] = None,
    objective: Annotated[
        str | None,
        recipe_option("supcon, cross-entropy; for train also tau-simclr, tau-moco, simclr, moco."),
    ] = None,
    backbone: Annotated[
        str | None,
        recipe_option("The backbone to keep frozen, or with --recipe fine-tune, to train."),
    ] = None,
    scorer: Annotated[str | None, recipe_option("The probe's scorers, joined by commas.")] = None,
    epochs: Count = None,
    batch_size: Count = None,
    image_size: Count = None,
    settings: Annotated[
        list[str] | None, recipe_option("Any other setting, as KEY=VALUE. Repeatable.", "--set")
    ] = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    cache: Annotated[
        bool,
        typer.Option(
            " /--no-cache", help="Keep no features of a frozen backbone.", show_default=False
        ),
    ] = True,
) -> None:
    """The options that `train` and `scal` share."""


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def with_settings(settings: list[str] | None, **options: Any) -> dict[str, Any]:
    from tau_probe.training.recipe import check_names

    values = {}
    for setting in settings or []:
        key, equals, text = setting.partition("=")
        if not equals:
            raise typer.BadParameter(f"--set takes KEY=VALUE, not {setting!r}.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text  # A shell has already taken the quotes off a string.
        values[key.strip().replace("-", "_")] = value
    check_names(values)
    return values | {name: value for name, value in options.items() if value is not None}
