"""`label`."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tau_probe.core.errors import import_extra
from . import options as o
from .select import load_probe_if_any
from .terminal import say

if TYPE_CHECKING:
    from tau_probe import Probe
    from tau_probe.labels.table import LabelTable
    from tau_probe.serve.label.questions import Questions


@o.shared(o.choosing, o.loading)
def label(
    pool: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="POOL...",
            help="Folders, tables, archives, URLs or embeddings. A diagnosis needs none.",
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="The label table.")] = Path("labels.csv"),
    classes: Annotated[
        str, typer.Option(metavar="A,B", help="The classes to start with, in key order.")
    ] = "",
    review: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Go through an audit's findings, or a diagnosis's groups."
        ),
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
    if not pool and review is None:
        raise typer.BadParameter("Give the POOL to label, or --review with a diagnosis.")
    for module in ("fastapi", "uvicorn"):
        import_extra(module, "label", "The labelling page")
    import webbrowser

    from tau_probe.labels.table import LabelTable
    from tau_probe.serve.label import server, session, startup
    from tau_probe.serve.listener import listening

    def ready(address: str) -> None:
        say(f"Answers are saved in {out} as you go. Press Ctrl+C to stop. The page is at:")
        print(address, flush=True)
        if open_browser:  # A text browser would hold this thread, which must start the server.
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()

    table = LabelTable(out, options["root"])
    with listening(port) as listener, table.reserved():
        loaded = load_probe_if_any(probe, options)
        questions: Questions
        if review is None:
            questions = startup.open_loop(
                pool or [], table, probe=loaded, budget=budget, random_share=random_share, **options
            )
        else:
            questions, copied = startup.open_review(
                review, pool or None, table, probe=loaded, **options
            )
            if copied:
                say(f"Added {copied:,} audited images to {out}, where they are corrected.")
        with suppress(KeyboardInterrupt):
            server.serve(session.Session(questions, table, classes.split(",")), listener, ready)
    _finish(questions, table, loaded, options["root"])
    if questions.kind == "audit":
        _correct_annotations(pool or [], table, options["root"])


def _finish(
    questions: "Questions", table: "LabelTable", probe: "Probe | None", root: Path | None
) -> None:
    """The server has stopped, and every answer is in the table."""
    from tau_probe.jobs.next_command import fit_advice, update_advice
    from tau_probe.report.tables import counted

    rows = table.rows()
    taken_out = sum(row.is_taken_out for row in rows)
    held = f"{table.path} holds {counted(sum(bool(row.label) for row in rows), 'label')}"
    say(f"{held}, and {counted(taken_out, 'image')} taken out." if taken_out else f"{held}.")
    if questions.kind == "audit":
        if unanswered := questions.progress(rows, ()).left:
            say(f"Findings are left on {counted(unanswered, 'image')}. The same command goes on.")
        say(fit_advice(table.path, root))
    elif questions.kind == "groups" and probe and rows:
        say(update_advice(probe, table.path, root))


def _correct_annotations(data: list[str], table: "LabelTable", root: Path | None) -> None:
    from tau_probe.labels.corrections import write_corrections

    for each in write_corrections(data, table, root):
        say(f"Wrote {each.path}. Boxes relabelled: {each.relabelled:,}; removed: {each.removed:,}.")
