"""`train`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tau_probe
from . import options as o
from .recipe_options import is_first_process, training, with_settings
from .summaries import say_fitted


@o.shared(training)
def train(
    data: Annotated[list[str], typer.Argument(metavar="DATA...", help="The images to train on.")],
    out: Annotated[Path, typer.Option(help="The probe folder to write.")] = Path("probe"),
    strict: o.Strict = False,
    seed: o.Seed = 0,
    **options: Any,
) -> None:
    """Train a head or a whole encoder, and save it as a probe. Run it again to resume."""
    probe = tau_probe.train(data, out, strict=strict, seed=seed, **with_settings(**options))
    if is_first_process():
        say_fitted(probe, out)
