"""Sessions of the labelling page, on ./labels.csv."""

from pathlib import Path

from samples import rows

from tau_probe.labels.table import LabelTable
from tau_probe.serve.label.session import Session
from tau_probe.serve.label.startup import open_loop, open_review

BY_INITIAL = {"b": "blue", "g": "green", "r": "red"}


def started(pool, classes=(), **options):
    table = LabelTable("labels.csv")
    return Session(open_loop(pool, table, **options), table, list(classes))


def reviewing(pool="train", findings=None):
    """`findings` are the lines of an audit.csv to write first."""
    if findings is not None:
        header = "path,label,issue,severity,suggested,related"
        Path("audit.csv").write_text("\n".join([header, *findings]) + "\n")
    table = LabelTable("labels.csv")
    return Session(open_review("audit.csv", pool, table)[0], table, [])


def answered(session, label, others=(), keep=False):
    return session.answer(session.state()["question"]["image"], label, list(others), keep)


def saved():
    return {Path(row["path"]).name: row["label"] for row in rows("labels.csv")}
