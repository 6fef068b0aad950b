"""`labels`."""

from pathlib import Path
from typing import Annotated

import typer

import tau_probe
from . import options as o
from .terminal import say

_LABELS = Path("labels.csv")


def labels(
    export: Annotated[
        Path, typer.Argument(help="A filled-in table, a tool's export, or class folders.")
    ],
    pool: Annotated[
        list[str], typer.Option("--pool", metavar="POOL", help="Where the images came from.")
    ],
    out: Annotated[Path, typer.Option(help="The label table to merge into.")] = _LABELS,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Let the export correct earlier labels.")
    ] = False,
    root: o.Root = None,
    fps: o.Fps = None,
) -> None:
    """Merge labels from a labelling tool into your label table."""
    merge = tau_probe.merge_labels(export, pool, out, root=root, fps=fps, overwrite=overwrite)
    say(
        f"Added {merge.added:,} labels, and {merge.unchanged:,} were there already. "
        f"{out} holds {merge.total:,}."
    )
    for title, lines in (
        ("were corrected", merge.corrected),
        ("paths no longer hold the image that was labelled", merge.changed),
        ("conflict, and were not taken (--overwrite corrects an earlier label)", merge.conflicts),
        ("were skipped or have no label", merge.skipped),
        ("match no single image in the pool", merge.unmatched),
    ):
        if lines:
            say(f"{len(lines):,} {title}:", "yellow")
            say("\n".join(f"  {line}" for line in lines))
