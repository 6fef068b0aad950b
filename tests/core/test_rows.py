"""Every column that `Row` declares, through every reader and writer. None is named here."""

import os
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from expected import own_weights
from samples import files, fill_in, write_rows

from tau_probe import Embeddings, Probe, TauProbeError, embed, embed_pool, merge_labels, select
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.files import file_hash
from tau_probe.core.rows import METADATA, TABLE_COLUMNS, Row, Rows
from tau_probe.data.file_list import from_json
from tau_probe.data.sources import Source
from tau_probe.encode.pipeline import Request
from tau_probe.encode.reader import Reader
from tau_probe.jobs.ray_cluster.shards import shards
from tau_probe.labels.batches import write_answered_batch
from tau_probe.labels.records import Selected
from tau_probe.training.image_set import ImageSet
from tau_probe.training.scal.pool import Pool


def table_of(folder, name):
    """Write a table in which every column has a value, and return its rows."""
    records = [
        {column: f"{column} {name} {number // 2}" for column in (*TABLE_COLUMNS, "My Note")}
        | {"path": str(path), "label": path.parent.name, "picked": "random"}
        | {"hash": file_hash(path)}
        for number, path in enumerate(files(folder))
    ]
    write_rows(name, records)
    return records


def values(rows):
    found = (
        {name: getattr(row, name) for name in TABLE_COLUMNS}
        | row.user_cells()
        | {"path": os.path.abspath(row.path)}
        for row in rows
    )
    return sorted(found, key=lambda record: record["path"])


def in_a_probe(records):
    """A probe does not keep the user's own columns."""
    own = [{name: record[name] for name in TABLE_COLUMNS} for record in records]
    return sorted(own, key=lambda record: record["path"])


@pytest.fixture
def expected(data):
    return table_of(data.train, "t.csv")


def test_listing_shards_and_training_images(expected):
    source = Source("t.csv", labelled=True)
    assert values(source) == expected
    assert values(Source(pd.DataFrame(expected), labelled=True)) == expected
    assert (
        values(item for each in shards(source, 7) for item in from_json(each["items"])) == expected
    )
    assert values(ImageSet.load(list(source), Preprocessing())[::2].about) == expected[::2]


def test_metadata_of_images_in_an_archive_or_in_memory(data):
    content, metadata = files(data.test)[0].read_bytes(), {name: name for name in METADATA}
    records = [{"image": content, **metadata, "age": 7}]
    pq.write_table(pa.Table.from_pylist(records), "own.parquet")
    pq.write_table(pa.table({"image": [content]}), "bare.parquet")
    write_rows("t.csv", [{"path": "bare.parquet", **metadata, "age": 7}])
    found = Source(["own.parquet", "t.csv", pd.DataFrame(records)], labelled=False)
    assert [item.metadata() for item in found] == [metadata | {"user_columns": '{"age": "7"}'}] * 3


def test_an_npz_with_an_unreadable_image_converts_to_parquet(expected, probe_folder):
    write_rows("t.csv", [*expected, dict.fromkeys(expected[0], "") | {"path": "missing.png"}])
    embed_pool("t.csv", "f.npz", backbone=probe_folder)
    assert embed_pool("f.npz", "f.parquet").unreadable == 1
    with pytest.warns(match="1 unreadable.*missing.png"):
        assert values(Reader("f.parquet", labelled=True).read(None, Request()).rows) == expected


@own_weights
@pytest.mark.parametrize("out", ["f.npz", "f.parquet"])
def test_stored_embeddings_a_probe_and_its_update(out, expected, data, probe_folder):
    # An unreadable row must not shift the others' columns.
    write_rows("t.csv", [dict.fromkeys(expected[0], "") | {"path": "missing.png"}, *expected])
    embed_pool("t.csv", out, backbone=probe_folder)
    with pytest.warns(match="1 unreadable"):
        assert values(Reader(out, labelled=True).read(None, Request()).rows) == expected
    with pytest.warns(match="1 unreadable"):
        Probe.fit(out, scorer="knn").save("probe")
    kept = values(Probe.load("probe").detector.model.fitted_images.sample.rows)
    assert kept == in_a_probe(expected)
    expected += table_of(data.test, "more.csv")
    Probe.load("probe").update("more.csv").save("probe")
    kept = values(Probe.load("probe").detector.model.fitted_images.sample.rows)
    assert kept == in_a_probe(expected)


def test_select_and_labels(expected, backbone):
    options = {"strategy": "random", "backbone": backbone, "out": "selected.csv"}
    picks = select("t.csv", len(expected), **options).picks
    assert values(picks) == [record | {"label": None} for record in expected]
    fill_in("selected.csv")
    merge_labels("selected.csv", "t.csv")
    assert values(Source("labels.csv", labelled=True)) == expected


def test_the_tables_of_a_run(expected):
    pool = Pool("t.csv", None, None, oracle=True, imbalance=1, seed=0)
    subset = pool.subset(len(expected), [], seed=0)
    assert not any(item.label for item in subset)
    about = ImageSet.load(subset, Preprocessing()).about
    picks = [Selected.of(about, n, rank=n, picked="random", reason="") for n in range(len(about))]
    write_answered_batch(picks, [pool.answer(pick.path) for pick in picks], "round.csv")
    assert values(Source("round.csv", labelled=True)) == expected


def test_embeddings_keep_their_columns_when_indexed_joined_or_changed(expected, probe_folder):
    images = embed("t.csv", backbone=probe_folder, scorer="knn")
    joined = Embeddings.concatenate([images[np.arange(len(images)) >= 5], images[:5]])
    assert values(joined.pooled().rows) == expected
    assert values(replace(images, labels=[]).rows) == [r | {"label": None} for r in expected]


def test_columns_of_any_type_become_text():
    images = Embeddings(np.eye(2), ["a", "b"], [1.0, np.nan], groups=np.array([[7], [7]]))
    assert list(images.rows) == [Row("a", "1", group="7"), Row("b", None, group="7")]
    images.picked = ["random", "auto"]
    assert images[[1]].picked == ["auto"]
    with pytest.raises(TauProbeError, match="2 feature rows but 1 groups"):
        Embeddings(np.eye(2), groups=["a"])
    assert len(set(Rows.of([Row(), Row(), Row(hash="h"), Row(hash="h")]).identities())) == 3
