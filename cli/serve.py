"""`serve`."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from tau_probe.core import progress
from . import options as o
from .terminal import say

_LIMITS, _DRIFT, _KEEPING = "Limits", "Drift", "Keeping images"


def _limits(
    max_megabytes: Annotated[
        float, typer.Option(help="A larger body gets 413.", rich_help_panel=_LIMITS)
    ] = 32,
    max_megapixels: Annotated[
        float, typer.Option(help="A larger image gets 413.", rich_help_panel=_LIMITS)
    ] = 64,
    max_queue: Annotated[
        int,
        typer.Option(help="A longer queue gives 503.", rich_help_panel=_LIMITS),
    ] = 64,
    drift_window: Annotated[
        int, typer.Option(help="Judge drift on this many recent images.", rich_help_panel=_DRIFT)
    ] = 200,
    stream_interval: Annotated[
        float,
        typer.Option(help="Seconds between a named stream's samples.", rich_help_panel=_DRIFT),
    ] = 10,
) -> None:
    """Named as `create_app` takes them."""


def _keeping(
    keep_flagged: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Keep the flagged images and a random sample here.",
            rich_help_panel=_KEEPING,
        ),
    ] = None,
    keep_share: Annotated[
        float, typer.Option(help="The share of all images to sample.", rich_help_panel=_KEEPING)
    ] = 0.02,
    keep_megabytes: Annotated[
        float, typer.Option(help="At this size, keep no more.", rich_help_panel=_KEEPING)
    ] = 1000,
) -> None:
    """Named as `create_app` takes them."""


@o.shared(o.deciding, _limits, _keeping)
def serve(
    probe: o.ProbeFolder = Path("probe"),
    host: Annotated[str, typer.Option(help="Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    token_file: Annotated[
        Path | None,
        typer.Option(help="Holds the token that callers send.", show_default="$TAU_PROBE_TOKEN"),
    ] = None,
    alpha: Annotated[
        float | None, typer.Option(callback=o.fraction, help="Flag at this alpha, not the probe's.")
    ] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add every class's probability.")
    ] = False,
    checkpoint: o.Checkpoint = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="The most in a batch.", rich_help_panel="Running")
    ] = None,
    **options: Any,
) -> None:
    """Score images over HTTP, and swap the probe whenever its folder changes."""
    from tau_probe.serve.service.factory import require_serve_extra

    require_serve_extra()
    from tau_probe.serve.service import server

    def ready(address: str) -> None:
        say(f"Serving {probe}. POST an image to /score. Press Ctrl+C to stop.")
        print(address, flush=True)

    token = token_file.read_text("utf-8-sig", "replace") if token_file else None
    options |= {"alpha": alpha, "probabilities": probabilities, "checkpoint": checkpoint}
    options |= {"device": device, "precision": precision, "batch_size": batch_size}
    with _as_a_service(), suppress(KeyboardInterrupt):
        server.serve(probe, host, port, token, ready, **options)


class _Say(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record), "yellow" if record.levelno >= logging.WARNING else "")


@contextmanager
def _as_a_service() -> Iterator[None]:
    """Show its log and no progress bar, and take SIGTERM as Ctrl+C, which is no failure."""
    log, handler = logging.getLogger("tau_probe.serve"), _Say()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    display = progress.display.set(None)
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
        progress.display.reset(display)
        log.removeHandler(handler)
