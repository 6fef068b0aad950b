"""Where a probe fails: by class, by column, image by image, and against another probe."""

import json
from dataclasses import replace

import numpy as np
import pytest
from samples import clusters, files, rows, write_rows
from scipy import stats
from sklearn import metrics as sklearn_metrics

from tau_probe import Embeddings, Probe, TauProbeError, evaluate
from tau_probe.core.metrics import variance_of_mean
from tau_probe.jobs.eval_differences import _rate
from tau_probe.report.eval_tables import evaluation_tables


def blurred(images, spread=5, seed=0):
    """So noisy that the classes overlap."""
    noise = np.random.default_rng(seed).normal(0, spread, images.features.shape)
    return replace(images, features=images.features.numpy() + noise)


def with_column(images, name, values):
    cells = [json.dumps({name: value}) for value in values]
    return Embeddings.of(images.features, images.rows.replace(user_columns=cells))


@pytest.fixture(scope="module")
def noisy():
    return Probe.fit_features(blurred(clusters(40, 0), 7), keep_strays=True)


def test_classes_and_confusion_match_scikit_learn(noisy):
    test = blurred(clusters(50, 1), 7, seed=1)
    result = evaluate(noisy, test)
    (row,) = result["classification"]
    said = noisy.score_features(test).label
    matrix = sklearn_metrics.confusion_matrix(test.labels, said)
    precision, recall, *_ = sklearn_metrics.precision_recall_fscore_support(test.labels, said)
    assert 0.5 < row["accuracy"] < 0.99
    assert [each["accuracy"] for each in row["by_class"].values()] == pytest.approx(recall)
    assert [each["precision"] for each in row["by_class"].values()] == pytest.approx(precision)
    shown = evaluation_tables(result)["Confusion, in images"][1]
    assert [[int(cell.replace(".", "0")) for cell in line[1:]] for line in shown] == matrix.tolist()
    assert f"lowest on c{recall.argmin()}" in result["verdict"]


def test_classes_that_the_probe_lacks_count_as_unfamiliar(feature_probe):
    known, new = clusters(30, 1), clusters(20, 2, (5, 6))
    mixed = evaluate(feature_probe, Embeddings.concatenate([new, known]))
    apart = evaluate(feature_probe, known, new)
    assert mixed["classification"] == apart["classification"]
    assert mixed["detection"] == [apart["detection"][0] | {"ood": "id: new classes"}]
    assert mixed["new_classes"] == ["c5", "c6"]
    assert "lacks them: c5, c6" in mixed["verdict"]
    # Other names for every class, or another case for one, are slips.
    for labels in ([name.replace("c", "k") for name in known.labels], ["C0", *known.labels[1:]]):
        slip = known[[0, *range(30, 90)]].labelled([labels[0], *labels[30:]])
        with pytest.raises(TauProbeError, match="does not know"):
            evaluate(feature_probe, slip)


def test_new_classes_of_a_shifted_set_are_told_from_that_set(feature_probe):
    night = blurred(clusters(30, 3, (0, 1, 5)))
    (row,) = evaluate(feature_probe, clusters(30, 1), shift={"night": night})["detection"]
    score = feature_probe.score_features(night).score
    assert row["auroc"] == pytest.approx(sklearn_metrics.roc_auc_score(np.arange(90) >= 60, score))


def test_a_slice_has_the_figures_of_its_images_alone(noisy):
    test, novel = blurred(clusters(40, 1), 7, 1), blurred(clusters(60, 2, (5,)), 7, 2)
    cameras = np.array(["north", "South", "south "] * 40)
    sliced = evaluate(
        noisy,
        with_column(test, "Camera", cameras),
        with_column(novel, "camera", ["south", "east"] * 30),
        by="camera",
    )["by"]
    south = evaluate(noisy, test[cameras != "north"], novel[::2])
    detection = {row.pop("value"): row for row in sliced["detection"]}
    assert [row.pop("value") for row in sliced["classification"]] == ["South", "north"]
    for name in ("images", "accuracy", "flagged", "coverage", "confusion"):
        assert sliced["classification"][0][name] == south["classification"][0][name]
    assert detection["South"] == pytest.approx(south["detection"][0])
    # No known image is from the east, and no unfamiliar one from the north.
    east = evaluate(noisy, test, novel[1::2])["detection"][0]
    assert detection["east"] == pytest.approx(east | {"false_alarm": None})
    assert detection["north"]["detected"] is None


def test_a_column_that_is_missing_or_too_fine_is_refused(feature_probe):
    test = with_column(clusters(70, 1), "serial", map(str, range(210)))
    with pytest.raises(TauProbeError, match=r"'site'.* can be label, serial"):
        evaluate(feature_probe, test, by="site")
    with pytest.raises(TauProbeError, match="210 values"):
        evaluate(feature_probe, test, by="serial")


def test_mistakes_are_the_images_behind_the_rates(noisy, tmp_path):
    test, novel = blurred(clusters(50, 1), 7, 1), blurred(clusters(50, 2, (5,)), 7, 2)
    table = tmp_path / "mistakes.csv"
    evaluate(noisy, with_column(test, "site", ["=A1"] * 150), novel, mistakes=table, root=".")
    known, unfamiliar = noisy.score_features(test), noisy.score_features(novel)
    expected = {
        "wrong label": np.array(test.paths)[np.array(known.label) != test.labels],
        "false alarm": np.array(test.paths)[known.is_ood],
        "missed": np.array(novel.paths)[~unfamiliar.is_ood],
    }
    for kind, paths in expected.items():
        assert len(paths)
        assert {row["path"] for row in rows(table) if row["mistake"] == kind} == set(paths)
    wrong = [row for row in rows(table) if row["mistake"] == "wrong label"]
    assert wrong == sorted(wrong, key=lambda row: -float(row["confidence"]))
    assert all(row["label"] != row["predicted"] and row["site"] == "'=A1" for row in wrong)


def test_two_probes_are_compared_on_the_same_images(noisy):
    wider = Probe.fit_features(blurred(clusters(40, 0, (0, 1, 2, 3)), 7), keep_strays=True)
    test, novel = blurred(clusters(40, 1, (0, 1, 2, 3)), 7, 1), blurred(clusters(50, 2, (5,)), 7, 2)
    result = evaluate(noisy, test, novel, against=wider)
    found = {row["figure"]: row for row in result["differences"]}
    right = [np.array(each.score_features(test).label) == test.labels for each in (noisy, wider)]
    assert (found["accuracy"]["a"], found["accuracy"]["b"]) == (right[0].mean(), right[1].mean())
    clear = evaluate(noisy, clusters(40, 1, (0, 1, 2, 3)), against=wider)
    assert clear["verdict"].startswith("B is better in accuracy on id by 25.0")
    assert result["against"] == evaluate(wider, test, novel)

    # DeLong's interval agrees with a paired bootstrap.
    scores = [
        np.stack([each.score_features(images).score for each in (noisy, wider)])
        for images in (test[:120], novel)
    ]
    wins = scores[1][:, :, None] > scores[0][:, None]
    gains, random = wins[1].astype(float) - wins[0], np.random.default_rng(0)
    drawn = [gains[random.choice(50, 50)][:, random.choice(120, 120)].mean() for _ in range(2000)]
    assert found["auroc"]["difference"] == pytest.approx(gains.mean())
    reach = found["auroc"]["high"] - found["auroc"]["difference"]
    assert reach == pytest.approx(2 * np.std(drawn), rel=0.1)

    same = evaluate(noisy, test, novel, against=noisy)
    assert same["verdict"].startswith("No clear difference")


def test_a_few_disagreements_or_groups_prove_nothing():
    worse, better = np.arange(200) >= 20, np.ones(200, bool)
    alone = _rate("accuracy", "id", worse, better, np.arange(200))
    # Bonett and Price, by hand: 21 and 1 of 202 disagree.
    reach = stats.norm.ppf(0.975) * ((22 / 202 - (20 / 202) ** 2) / 202) ** 0.5
    assert (alone["low"], alone["high"]) == pytest.approx(
        20 / 202 + np.array([-reach, reach]), 0.02
    )
    assert _rate("accuracy", "id", worse, better, np.arange(200) // 20)["low"] < 0
    assert _rate("accuracy", "id", np.arange(200) >= 4, better, np.arange(200))["low"] < 0
    values = np.random.default_rng(0).normal(size=30)
    variance, _ = variance_of_mean(values.repeat(5), np.arange(30).repeat(5))
    assert variance == pytest.approx(stats.sem(values) ** 2)


def test_the_command(cli, data, probe_folder):
    listed = [*files(data.test), *files(data.novel)]
    write_rows("test.csv", [{"path": p, "label": p.parent.name, "lot": "7"} for p in listed])
    probe = ("--probe", probe_folder)
    out = cli("eval test.csv --by lot --mistakes wrong.csv", *probe).out
    assert out.startswith("Accuracy 100.0%; catches 100% of id: new classes")
    assert "Detection by lot" in out
    assert "wrong.csv" in cli("update wrong.csv --out other", *probe, code=1).err
    assert "is an input too" in cli("eval test.csv --mistakes test.csv", *probe, code=1).err
    assert "B - A" in cli("eval test.csv --mistakes wrong.csv", *probe, *probe).out
    assert "twice" in cli("eval test.csv", *probe * 3, code=2).err
