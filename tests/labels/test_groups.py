"""A pool's `group` and other columns reach the label table, however the labels come back."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import files, fill_in, rows, write_rows

from tau_probe import TauProbeError, merge_labels, run_scal, score_pool, select
from tau_probe.data.sources import Source
from tau_probe.data.tables.reader import read_table
from tau_probe.labels.table import LabelTable


@pytest.fixture
def groups(data):
    found = {str(path): f"{number // 3:02d}" for number, path in enumerate(files(data.test))}
    write_rows("pool.csv", [{"path": path, "group": group} for path, group in found.items()])
    return found


def check_grouped(table, groups, count):
    found = {row.path: row.group for row in LabelTable(table).rows()}
    assert len(found) == count
    assert found == {path: groups[path] for path in found}


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_an_export_gives_the_groups_that_the_pool_lacks(suffix, groups, probe, data):
    select("pool.csv", 4, probe=probe, out="selected.csv")
    fill_in("selected.csv")
    merge_labels("selected.csv", data.test, f"labels.{suffix}")
    check_grouped(f"labels.{suffix}", groups, 4)


def test_the_pool_gives_the_groups_that_a_tool_drops(groups, probe):
    select("pool.csv", 4, probe=probe, out="batch/cat", format="folder")
    merge_labels("batch", "pool.csv")
    check_grouped("labels.csv", groups, 4)


def test_an_image_folder_holds_its_groups(groups, probe):
    picks = select("pool.csv", 4, probe=probe, out="batch", format="imagefolder").picks
    assert [row["group"] for row in rows("batch/metadata.csv")] == [groups[p.path] for p in picks]


def test_earlier_rows_gain_a_group_and_keep_the_rest(groups):
    first, second, third = list(groups)[:9:3]
    Path("labels.csv").write_text(f"path,note,label,Group\n{first},x,a,\n{second},y,a,mine\n")
    Path("export.csv").write_text(f"path,label,group\n{third},b,stale\n")
    merge_labels("export.csv", "pool.csv")
    found = [(row["note"], row["Group"]) for row in rows("labels.csv")]
    assert found == [("x", "00"), ("y", "mine"), ("", "02")]


OWN = {"Site": "007", "=Note": "=SUM(1); x", "id": "a", "reason": "scratched"}


@pytest.fixture
def described(data):
    write_rows("pool.csv", [{"path": path, **OWN} for path in files(data.test)])


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_other_columns_reach_a_batch_and_the_label_table(suffix, described, probe):
    out = f"labels.{suffix}"
    for batch in ("first.csv", "second.csv"):
        select("pool.csv", 2, probe=probe, out=batch, exclude=list(Path().glob("first.csv")))
        found = rows(batch)[0]
        assert (found["Site"], found["'=Note"], found["id"]) == ("007", "'=SUM(1); x", "a")
        assert found["reason"] != OWN["reason"]
        write_rows(batch, [row | {"Checked by": batch} for row in rows(batch)])
        fill_in(batch)
        merge_labels(batch, "pool.csv", out)
    expected = [OWN | {"Checked by": f"{name}.csv"} for name in ("first", "second") for _ in "12"]
    assert [row.user_cells() for row in LabelTable(out).rows()] == expected


def test_other_columns_join_an_earlier_table_as_text(described, data):
    first, second = files(data.test)[:2]
    Path("labels.csv").write_text(f"path,label,SITE\n{first},a,mine\n")
    Path("export.csv").write_text(f"path,label\n{second},b\n")
    merge_labels("export.csv", "pool.csv")
    found = [(row["SITE"], row["'=Note"]) for row in rows("labels.csv")]
    assert found == [("mine", "'=SUM(1); x"), ("007", "'=SUM(1); x")]


def test_a_parquet_table_keeps_the_types_of_other_columns(data):
    first, second = map(str, files(data.test)[:2])
    own = {"age": [50], "box": [[1, 2]]}
    pq.write_table(before := pa.table({"path": [first], "label": ["a"], **own}), "labels.parquet")
    write_rows("export.csv", [{"path": second, "label": "b", "age": 61, "box": "[3, 4]"}])
    merge_labels("export.csv", data.test, "labels.parquet")
    after = pq.read_table("labels.parquet").select(before.column_names)
    assert (after["age"].to_pylist(), after["box"].to_pylist()) == ([50, 61], [[1, 2], None])


def test_cells_that_a_table_could_not_hold_are_not_carried_as_they_are(probe, data):
    record = {"path": str(files(data.test)[0]), "long": "x" * 200_000, "odd": "a\0b"}
    pq.write_table(pa.Table.from_pylist([record | {"features": [0.5] * 99}]), "pool.parquet")
    select("pool.parquet", 1, probe=probe, out="selected.csv")
    ((_, row),) = read_table("selected.csv")
    assert (row["long"], row["odd"], row["features"]) == ("", "a\ufffdb", "")


def test_no_empty_column_appears(probe, data):
    for out in ("first.csv", "second.csv"):
        select(data.test, 2, probe=probe, out=out, exclude=list(Path().glob("first.csv")))
        assert "group" not in rows(out)[0]
        fill_in(out)
        assert merge_labels(out, data.test).added == 2
        assert list(rows("labels.csv")[0]) == ["path", "label", "picked", "hash"]


def test_the_first_round_of_a_run(groups):
    check_grouped(run_scal("pool.csv", "run", recipe="scal-small", budget=6)[0].waiting, groups, 6)


def test_the_clusters_in_a_table_of_scores_are_not_groups(probe, data):
    score_pool(probe, data.novel, "scores.csv")
    write_rows("scores.csv", [row | {"group": "1"} for row in rows("scores.csv")])
    assert {item.group for item in Source("scores.csv", labelled=False)} == {""}
    select("scores.csv", 2, probe=probe, out="selected.csv")
    fill_in("selected.csv")
    merge_labels("selected.csv", "scores.csv")
    assert "group" not in rows("labels.csv")[0]


def test_a_group_that_is_not_utf8_is_refused(data):
    Path("pool.csv").write_bytes(f"path,group\n{files(data.test)[0]},José\n".encode("cp1252"))
    with pytest.raises(TauProbeError, match="line 2 is not UTF-8"):
        list(Source("pool.csv", labelled=False))
