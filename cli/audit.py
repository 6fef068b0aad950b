"""`audit`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

import tau_probe
from . import options as o
from .terminal import say, say_counts

_OVERLAPS_SHOWN = 5  # The report lists more.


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
    from tau_probe.report.audit import summary_lines

    report = report or out.with_suffix(".html")
    found = tau_probe.audit(data, against=against, out=out, report=report, strict=strict, **options)
    for line in summary_lines(found):
        say(line)
    say_counts("Left out", found.left_out)
    if found.overlaps:
        worst = found.overlaps[:_OVERLAPS_SHOWN]
        pairs = [f"{each.first} and {each.second} ({each.share:.0%})" for each in worst]
        say(f"Classes that overlap: {', '.join(pairs)}.")
    say(f"Wrote {out} and {report}.")
    # Features with no paths have no pictures to show.
    if not all(re.fullmatch(r"row \d+", each.path) for each in found.findings):
        from tau_probe.jobs.next_command import review_command

        say(f"To go through them: {review_command(data, out, options)}")
