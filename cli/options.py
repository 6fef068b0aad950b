"""Options that several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

_RUNNING, _BACKBONE = "Running", "Backbone"

Command = Callable[..., None]


def fraction(value: float | None) -> float | None:
    if value is not None and not 0 < value < 1:
        raise typer.BadParameter("It must be between 0 and 1.")
    return value


Pool = Annotated[
    list[str],
    typer.Argument(
        metavar="POOL...", help="Folders, tables, archives, URLs, boxes, videos or embeddings."
    ),
]
Device = Annotated[
    str, typer.Option(help="auto, cpu, cuda, cuda:1, mps.", rich_help_panel=_RUNNING)
]
Precision = Annotated[
    Literal["auto", "fp32", "bf16", "int8"],
    typer.Option(help="auto is bf16 where the hardware has it.", rich_help_panel=_RUNNING),
]
Checkpoint = Annotated[
    Path | None,
    typer.Option(
        help="Your own weights for the backbone. FILE::NAME picks one of several networks.",
        rich_help_panel=_BACKBONE,
    ),
]
Backbone = Annotated[
    str | None,
    typer.Option(
        help="A timm name, open_clip:NAME.TAG, transformers:REPO, an alias, or a probe's folder.",
        show_default="dinov2-small",
        rich_help_panel=_BACKBONE,
    ),
]
Seed = Annotated[
    int, typer.Option(min=0, max=2**31, help="Seeds every random choice.", rich_help_panel=_RUNNING)
]
Root = Annotated[
    Path | None,
    typer.Option(help="The folder that paths in tables are relative to, if not their own."),
]
Fps = Annotated[
    float | None,
    typer.Option(
        metavar="N",
        help="Frames to take from each second of a video. inf takes them all.",
        show_default="2",
    ),
]
LabelledData = Annotated[
    list[str], typer.Argument(metavar="DATA...", help="Class folders, a table or embeddings.")
]
ChangedProbe = Annotated[
    Path | None, typer.Option(help="The folder to write.", show_default="--probe")
]
ProbeFolder = Annotated[Path, typer.Option("--probe", help="The probe's folder.")]
Report = Annotated[
    Path | None, typer.Option(metavar="FILE.html", help="Also write an HTML report.")
]
Strict = Annotated[bool, typer.Option("--strict", help="Fail at the first unreadable image.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
PooledOnly = Annotated[
    bool, typer.Option("--pooled-only", help="Use the pooled features alone, no layers or logits.")
]
Calibration = Annotated[
    str | None, typer.Option(metavar="DATA", help="Separate known images that set the threshold.")
]
Alpha = Annotated[float, typer.Option(callback=fraction, help="The share of known images to flag.")]
Ood = Annotated[
    list[str] | None, typer.Option(metavar="DATA", help="Unfamiliar images. Repeat for more sets.")
]
Ray = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Run on Ray: auto, local or host:port. --out is then a folder of Parquet parts.",
        rich_help_panel=_RUNNING,
    ),
]
Format = Annotated[
    Literal["csv", "folder", "label-studio", "cvat", "fiftyone", "imagefolder"],
    typer.Option(help="How to write the batch."),
]


def loading(
    checkpoint: Checkpoint = None,
    device: Device = "auto",
    precision: Precision = "auto",
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Images a forward pass.", rich_help_panel=_RUNNING)
    ] = None,
    cache: Annotated[
        bool,
        typer.Option(
            " /--no-cache",
            help="Use no cached features, and write nothing to the cache.",
            show_default=False,
            rich_help_panel=_RUNNING,
        ),
    ] = True,
) -> None:
    """The options of every command that runs a backbone, named as `Probe.load` takes them."""


def choosing(
    backbone: Backbone = None,
    image_size: Annotated[
        int | None,
        typer.Option(min=8, max=2048, help="Input side in pixels.", rich_help_panel=_BACKBONE),
    ] = None,
    resize: Annotated[
        Literal["squash", "pad", "crop"] | None,
        typer.Option(
            help="squash and pad show the whole image; crop shows only its centre.",
            show_default="squash, or with --classifier model the model's own",
            rich_help_panel=_BACKBONE,
        ),
    ] = None,
    window: Annotated[
        str | None,
        typer.Option(
            metavar="LOW,HIGH",
            help="The values shown as black and white, in images of more than 8 bits.",
            show_default="learned",
            rich_help_panel=_BACKBONE,
        ),
    ] = None,
    bands: Annotated[
        str | None,
        typer.Option(
            metavar="3,2,1",
            help="The one or three bands to show, counted from 1.",
            rich_help_panel=_BACKBONE,
        ),
    ] = None,
    root: Root = None,
    fps: Fps = None,
    seed: Seed = 0,
) -> None:
    """The further options of a command that may start without a probe."""


def deciding(
    coverage: Annotated[
        float | None,
        typer.Option(callback=fraction, help="Give sets that hold the true class this often."),
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(callback=fraction, help="Abstain so that the other labels err this rarely."),
    ] = None,
) -> None:
    """The options that turn scores into decisions, named as `Probe.load` takes them."""


def names(group: Command) -> list[str]:
    return list(inspect.signature(group).parameters)


def shared(*groups: Command) -> Callable[[Command], Command]:
    """Give a command each group's parameters as options, which arrive in its `**options`."""

    def add(command: Any) -> Command:
        every = [
            p for each in (command, *groups) for p in inspect.signature(each).parameters.values()
        ]
        named = [p.replace(kind=p.KEYWORD_ONLY) for p in every if p.kind != p.VAR_KEYWORD]
        command.__signature__ = inspect.Signature(named)
        command.__annotations__ = {p.name: p.annotation for p in named}
        return command

    return add
