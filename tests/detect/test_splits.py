"""No hold-out splits a group, loses a class, or calibrates on a strategy's pick."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import clusters

from tau_probe import Embeddings
from tau_probe.detect import splits
from tau_probe.detect.batches import FittingSet
from tau_probe.detect.fit_data import FitData


def table(labels, groups, picked=()):
    count = len(labels)
    return Embeddings(
        np.zeros((count, 1)),
        labels=labels,
        hashes=[str(row) for row in range(count)],
        picked=list(picked),
        groups=groups,
    )


def shared_groups(rows, held):
    groups = np.array(rows.groups)
    return (set(groups[held]) & set(groups[~held])) - {""}


any_rows = st.lists(
    st.tuples(
        st.sampled_from("abc"),
        st.sampled_from(["", *"pqrstuvw"]),
        st.sampled_from(["", "", "", "random", "auto"]),
    ),
    min_size=1,
    max_size=40,
).map(lambda rows: table(*map(list, zip(*rows, strict=True))))


@given(any_rows, st.integers(0, 99))
def test_training_withholds_whole_groups_of_random_rows_and_keeps_every_class(rows, seed):
    held = splits.withhold(rows, 0.3, seed)
    assert not shared_groups(rows, held)
    assert set(rows[~held].labels) == set(rows.labels)
    assert "auto" not in rows[held].picked
    assert held.sum() <= len(rows) / 2


@given(any_rows, st.randoms())
def test_a_round_never_calibrates_on_a_group_that_it_trains_on(rows, random):
    recorded = set(random.sample(rows.hashes, len(rows) // 2))
    held = splits.still_withheld(rows, recorded)
    assert not shared_groups(rows, held)
    assert set(rows[~held].labels) == set(rows.labels)
    assert set(rows[held].hashes) <= recorded


@pytest.mark.parametrize(("size", "expected"), [(1, 20), (4, 20), (8, 24), (100, 0)])
def test_the_share_withheld_is_met_in_whole_groups(size, expected):
    rows = table(["a", "b"] * 50, [f"g{row // size}" for row in range(100)])
    assert splits.withhold(rows[:96] if size == 8 else rows, 0.2, seed=0).sum() == expected


def test_a_batch_withholds_no_group_that_was_or_will_be_trained_on():
    batch = table([None] * 6, list("ppqrrs"), ["auto", *["random"] * 5])
    held = splits.withhold_from_batch(batch, 2, trained_groups={"q"})
    assert batch[held].groups == ["r", "r", "s"]
    assert not splits.withhold_from_batch(batch, 3, trained_groups={"q"}).any()  # too few groups


def test_junk_does_not_release_its_group():
    rows = table(["a", "a", "_junk", "a"], list("pppq"))
    assert splits.still_withheld(rows, {"0", "1"}).tolist() == [True, True, False, False]


def test_folds_hold_out_each_row_once_with_its_group():
    images = clusters(24, seed=0)
    names = [f"patient {row % 12}" for row in range(len(images))]
    data, about = FitData.of(images, seed=0), images.rows.replace(group=names)
    found = list(splits.folds(data.known, data.is_random, splits.find_groups(data.known, about)))
    assert sorted(torch.cat([held for _, held in found]).tolist()) == list(range(len(images)))
    for fitted, held in found:
        assert not {names[row] for row in fitted} & {names[row] for row in held}


@pytest.mark.parametrize(("classes", "count"), [(1000, 5), (2000, 1)])
def test_of_thousands_of_classes_one_fold_is_held_out(classes, count):
    rows = torch.arange(5 * classes)
    known, every = FittingSet({"features": rows[:, None]}, rows // 5, classes), rows >= 0
    found = list(splits.folds(known, every, splits.Groups(rows, every, [], ~every)))
    assert len(found) == count
    assert known.targets[found[0].held].tolist() == list(range(classes))
