"""The options that turn a probe's scores into decisions."""

from typing import Annotated

import typer

from .options import fraction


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
    """Named as `Probe.load` takes them."""
