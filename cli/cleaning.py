"""`audit` and `label`."""

import shlex
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

import tau_probe
from tau_probe.core.errors import import_extra
from . import options as o
from .selecting import probe_at_hand
from .terminal import say, say_counts

_OVERLAPS = 5


@o.shared(o.choosing, o.loading)
def audit(
    data: Annotated[
        list[str], typer.Argument(metavar="DATA...", help="Images, with labels or without.")
    ],
    against: Annotated[
        list[str] | None,
        typer.Option(metavar="DATA", help="Another set, such as the test images, to find leaks."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The table of findings.")] = Path("audit.csv"),
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE.html", help="The report.", show_default="--out, as .html"),
    ] = None,
    strict: o.Strict = False,
    **options: Any,
) -> None:
    """Find wrong labels, strays, copies, and copies across two sets."""
    report = report or out.with_suffix(".html")
    found = tau_probe.audit(data, against=against, out=out, report=report, strict=strict, **options)
    counts = found.counts()
    likely = sum(each.issue == "wrong_label" and each.severity > 0.5 for each in found.findings)
    say(
        f"Of {found.images:,} images: {likely:,} likely wrong labels (and "
        f"{counts['wrong_label'] - likely:,} less likely), {counts['stray']:,} strays, "
        f"{counts['copy']:,} copies" + f", {counts['leak']:,} leaks" * bool(against) + "."
    )
    say_counts("Left out", found.left_out)
    if pairs := [f"{x.first} and {x.second} ({x.share:.0%})" for x in found.overlaps[:_OVERLAPS]]:
        say(f"Classes that overlap: {', '.join(pairs)}.")
    say(f"Wrote {out} and {report}.")
    if found.findings:
        command = shlex.join(["tau-probe", "label", *data, "--review", str(out)])
        say(f"To go through them: {command}")


@o.shared(o.choosing, o.loading)
def label(
    pool: o.Pool,
    out: Annotated[Path, typer.Option(help="The label table.")] = Path("labels.csv"),
    classes: Annotated[
        str, typer.Option(metavar="A,B", help="The classes to start with, in key order.")
    ] = "",
    review: Annotated[
        Path | None, typer.Option(metavar="AUDIT.csv", help="Go through an audit's findings.")
    ] = None,
    probe: Annotated[
        Path | None,
        typer.Option(help="Its backbone and labels.", show_default="probe, if there is one"),
    ] = None,
    budget: Annotated[int, typer.Option(min=1, max=1000, help="Images a round.")] = 20,
    random_share: Annotated[
        float, typer.Option(min=0, max=1, help="The share drawn at random, to calibrate on.")
    ] = 0.2,
    port: Annotated[int, typer.Option(min=0, max=65535, show_default="a free one")] = 0,
    open_browser: Annotated[
        bool, typer.Option(" /--no-open", help="Only print the address.", show_default=False)
    ] = True,
    **options: Any,
) -> None:
    """Label images in the browser, with each batch picked from the answers so far."""
    for module in ("fastapi", "uvicorn"):
        import_extra(module, "label", "The labelling page")
    import webbrowser

    from tau_probe.active.labels.table import LabelTable
    from tau_probe.jobs.label import opening, server, session
    from tau_probe.jobs.label.questions import Questions

    def ready(address: str) -> None:
        say(f"Answers are saved in {out} as you go. Press Ctrl+C to stop. The page is at:")
        print(address, flush=True)
        if open_browser:  # A text browser would hold this thread, which must start the server.
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()

    with server.listening(port) as listener:
        table, loaded = LabelTable(out, options["root"]), probe_at_hand(probe, options)
        questions: Questions
        if review is None:
            questions = opening.open_loop(
                pool, table, probe=loaded, budget=budget, random_share=random_share, **options
            )
        else:
            questions, copied = opening.open_review(review, pool, table, probe=loaded, **options)
            if copied:
                say(f"Copied {copied:,} labels into {out}, where they are corrected. Fit on that.")
        with suppress(KeyboardInterrupt):
            server.serve(session.Session(questions, table, classes.split(",")), listener, ready)
    say(f"{out} holds {sum(bool(row.label) for row in table.rows()):,} labels.")
