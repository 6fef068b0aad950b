"""The entry point: registers the commands, and turns failures into one message."""

import ctypes
import gc
import sys
import warnings
from collections.abc import Callable
from importlib.metadata import version as installed_version
from typing import Annotated, Any

import typer

from tau_probe import TauProbeError, TauProbeWarning
from tau_probe.core import progress
from tau_probe.core.arguments import named_as_flags
from .audit import audit
from .cache import cache
from .calibrate import calibrate
from .compare import compare
from .demo import demo
from .diagnose import diagnose
from .embed import embed
from .eval import evaluate
from .export import export
from .fit import fit
from .info import info
from .label import label
from .labels import labels
from .scal import scal
from .score import score
from .select import select
from .serve import serve
from .simulate import simulate
from .terminal import say, show_progress, write_any_character
from .train import train
from .update import update
from .zoo import zoo

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo,
    "fit": fit,
    "calibrate": calibrate,
    "update": update,
    "score": score,
    "diagnose": diagnose,
    "embed": embed,
    "eval": evaluate,
    "select": select,
    "labels": labels,
    "label": label,
    "audit": audit,
    "simulate": simulate,
    "train": train,
    "scal": scal,
    "compare": compare,
    "serve": serve,
    "export": export,
    "info": info,
    "zoo": zoo,
    "cache": cache,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tau-probe {installed_version('tau-probe')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Find the unfamiliar images in a pool, and the ones to label next."""


def run(arguments: list[str] | None = None) -> None:
    """Run one command line. Ends in SystemExit: 0, 1 for a failure, 2 for usage."""
    write_any_character()
    shown: set[str] = set()

    def show_warning(message: Any, category: type[Warning], *where: Any) -> None:
        # Other libraries' warnings are about their own internals, or repeat an error row.
        if issubclass(category, TauProbeWarning) and str(message) not in shown:
            shown.add(str(message))
            say(f"Warning: {message}", "yellow")

    def show_once(line: str) -> None:
        if line not in shown:
            shown.add(line)
            say(line, "dim")

    words = sys.argv[1:] if arguments is None else arguments
    probes = sum(word.partition("=")[0] == "--probe" for word in words)
    if probes > 1 and words[0] != "eval":  # The last would win.
        say("Error: --probe is given twice. Run the command once for each probe.", "red")
        sys.exit(2)
    token = progress.display.set(show_progress)
    try:
        with warnings.catch_warnings(), named_as_flags(), progress.announcing_to(show_once):
            warnings.simplefilter("always", TauProbeWarning)
            warnings.showwarning = show_warning  # type: ignore[assignment]
            app(arguments, prog_name="tau-probe")
    except (TauProbeError, OSError) as error:
        say(f"Error: {error}", "red")
        sys.exit(1)
    finally:
        progress.display.reset(token)


def main() -> None:
    tune_process()
    try:
        run()
    finally:
        gc.freeze()  # Exit need not search torch's objects for cycles either.


def tune_process() -> None:
    """Process-wide settings, which the library leaves alone because a service may not want them."""
    # Importing torch makes a million long-lived objects, which the collector would keep visiting.
    gc.set_threshold(200_000, 20, 100)
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # glibc hands each large activation back to the kernel, then faults it in again.
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 512 << 20)
