import json
import tempfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tau_probe import TauProbeError
from tau_probe.data.tables.items import table_items
from tau_probe.data.tables.reader import read_table
from tau_probe.data.tables.writer import write_table

ROWS = [("img/a.png", "NA"), ("img/b.png", "01"), ("img/c.png", "1"), ("img/d.png", "café")]
CLEAN = "path,label\n" + "".join(f"{path},{label}\n" for path, label in ROWS)


@pytest.fixture(autouse=True)
def _images(_own_folders):
    Path("img").mkdir()
    for path, _ in ROWS:
        Path(path).touch()


def read(table, **options):
    return [(item.path, item.label) for item in table_items(table, labelled=True, **options)]


SAVED = {
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "blank rows": CLEAN.replace("\n", "\n,\n\n"),
    "title": "Labels for March,\n\n" + CLEAN,
    "headings": CLEAN.replace("path,label", "Path, label "),
    "backslashes": CLEAN.replace("/", "\\"),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("case", SAVED)
def test_csv_as_people_save_it(case):
    Path("t.csv").write_bytes(SAVED[case].encode())
    assert read("t.csv") == ROWS


def test_the_other_formats():
    book = openpyxl.Workbook()
    for row in [("A title",), ("Path", "Label"), *ROWS[:2], ("img/c.png", 1.0), ROWS[3]]:
        book.active.append(row)
    book.save("t.xlsx")
    records = [{"path": path, "label": label} for path, label in ROWS]
    pq.write_table(pa.Table.from_pylist(records), "t.parquet")
    Path("t.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert read("t.xlsx") == read("t.parquet") == read("t.jsonl") == ROWS


def test_paths_are_relative_to_the_table_or_the_root():
    write_table("out/t.csv", {"path": str, "label": str}, [{"path": "img/a.png", "label": "x"}])
    assert Path("out/t.csv").read_text() == "path,label\n../img/a.png,x\n"
    assert read("out/t.csv") == [("img/a.png", "x")]
    Path("out/u.csv").write_text(CLEAN)
    assert read("out/u.csv", root=".") == ROWS


AMBIGUOUS = {
    "UTF-8": CLEAN.encode("cp1252"),
    "CSV UTF-8": CLEAN.encode("utf-16"),
    "no `path` column": CLEAN.replace("path", "picture").encode(),
    "differ only in case": CLEAN.replace("café", "na").encode(),
    "on line 2 and 'dog' on line 6": (CLEAN + "img/a.png,dog\n").encode(),
    "line 3: more cells": CLEAN.replace("01", "a,b").encode(),
    "line 2: .* Check its quotes": CLEAN.replace("NA", '"NA').encode(),
    "line 5: img/e.png does not exist": CLEAN.replace("d.png", "e.png").encode(),
    "over the limit": CLEAN.encode() + b"x" * (2 << 20),
}


@pytest.mark.parametrize("message", AMBIGUOUS)
def test_an_ambiguous_table_names_its_cause(message):
    Path("t.csv").write_bytes(AMBIGUOUS[message])
    with pytest.raises(TauProbeError, match=message):
        read("t.csv")


def test_formulas_stay_text():
    write_table("t.csv", {"path": str, "label": str}, [{"path": "@a.png", "label": "=SUM(1)"}])
    assert Path("t.csv").read_text() == "path,label\n./@a.png,'=SUM(1)\n"


@given(
    st.lists(st.text("=+-@'\",;\t\r\n 01aé写\\", max_size=6), min_size=1, max_size=6),
    st.sampled_from([".csv", ".tsv", ".parquet", ".jsonl"]),
)
def test_any_text_survives_a_round_trip(labels, suffix):
    with tempfile.TemporaryDirectory() as folder:
        records = [{"path": f"{folder}/a.png", "label": label} for label in labels]
        write_table(table := f"{folder}/t{suffix}", {"path": str, "label": str}, records)
        assert [row["label"] for _, row in read_table(table)] == labels
