"""`embed`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tau_probe
from . import options as o
from .summaries import say_read

if TYPE_CHECKING:
    pass


@o.shared(o.choosing, o.loading)
def embed(
    data: o.Pool,
    out: Annotated[
        Path | None, typer.Option(help="An .npz or .parquet file.", show_default="features.npz")
    ] = None,
    scorer: Annotated[str, typer.Option(help="Store what fitting these scorers needs.")] = "auto",
    pooled_only: o.PooledOnly = False,
    strict: o.Strict = False,
    ray: o.Ray = None,
    **options: Any,
) -> None:
    """Store the images' features, for other commands or your own code."""
    out = out or Path("features" if ray else "features.npz")
    summary = tau_probe.embed_pool(
        data, out, scorer=scorer, pooled_only=pooled_only, strict=strict, ray=ray, **options
    )
    say_read("Embedded", summary, out)
