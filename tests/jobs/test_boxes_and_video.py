import io
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from detection_sets import coco_of, write_every_format, write_json, write_photos, write_yolo
from expected import own_weights, some_strays, too_few_to_calibrate, uneven_flags
from PIL import Image
from samples import picture, rows, write_rows
from videos import write_video

from tau_probe import (
    Detector,
    Embeddings,
    Probe,
    TauProbeError,
    diagnose,
    embed,
    score_pool,
    select,
)
from tau_probe.core.rows import Row, Rows
from tau_probe.data.sources import Source
from tau_probe.detect.events import Timeline
from tau_probe.detect.leaks import groups_of
from tau_probe.detect.pool_tally import PoolTally
from tau_probe.labels.corrections import write_corrections
from tau_probe.labels.table import LabelTable

pytestmark = [own_weights, some_strays, uneven_flags]


def film(path, seconds, strange=(), seed=0):
    """Four frames a second of one known class, but for noise in the `strange` seconds."""
    random = np.random.default_rng(seed)
    names = ["noise" if frame // 4 in strange else "red" for frame in range(4 * seconds)]
    frames = [picture(name, random) for name in names]
    return write_video(path, frames, rate=4, options={"crf": "4", "preset": "ultrafast"})


def frame_rows(video, seconds, group=None):
    own = f"/clips/{video}" if group is None else group
    return [Row(f"{video}::{2 * time}", group=own).with_cell("time", str(time)) for time in seconds]


def with_features(listed):
    features = torch.randn(len(listed), 24, generator=torch.Generator().manual_seed(0))
    return Embeddings.of(features, Rows.of(listed))


def test_boxes_are_fitted_on_and_a_new_object_is_flagged_by_its_id(cli, backbone):
    write_json("train/coco.json", coco_of(write_photos("train", 25)))
    stored = coco_of(write_photos("pool", 2, seed=1, names=["red", "noise", "blue"]))
    stored["annotations"][0]["bbox"][2] = 0
    write_json("pool/coco.json", stored)
    cli("fit train/coco.json --backbone", backbone)
    cli("score pool/coco.json --report r.html")
    found = {row["annotation"]: row for row in rows("scores.csv")}
    assert "the box is empty" in found["100"]["error"]
    assert (found["104"]["is_ood"], found["103"]["label"]) == ("true", "red")
    assert "time" not in found["100"]
    assert Path("r.html").read_text().count("data:image/jpeg") > 10
    cli("score scores.csv --out again.csv")
    again = {row["annotation"]: row["score"] for row in rows("again.csv")}
    assert again == {key: row["score"] for key, row in found.items()}


def test_flagged_frames_become_events_with_a_timeline(cli, probe_folder):
    film("a.mp4", 12, strange=(2, 3, 9))
    cli("score a.mp4 --fps 4 --alpha 0.02 --events e.csv --report r.html --probe", probe_folder)
    scores = rows("scores.csv")
    assert [float(row["time"]) for row in scores] == [n / 4 for n in range(48)]
    events = rows("e.csv")
    assert list(events[0]) == ["path", "start", "end", "peak_time", "peak_score"]
    assert [(e["path"], e["start"], e["end"]) for e in events] == [
        ("a.mp4", "2", "3.75"),
        ("a.mp4", "9", "9.75"),
    ]
    peak = max(scores[8:16], key=lambda row: float(row["score"]))
    assert (events[0]["peak_time"], events[0]["peak_score"]) == (peak["time"], peak["score"])
    assert "0:02.0 to 0:03.8" in Path("r.html").read_text()
    assert (
        "in use already" in cli("score a.mp4 --events scores.csv --probe", probe_folder, code=1).err
    )


def test_stored_embeddings_and_a_diagnosis_keep_each_frame_s_time(cli, probe, probe_folder):
    cli("embed", film("a.mp4", 6, strange=(4,)), "--fps 1 --out a.npz --backbone", probe_folder)
    assert 4 in [event.peak_time for event in score_pool(probe, "a.npz", "s.csv").events]
    assert [row["time"] for row in diagnose(probe, "a.mp4", fps=1).records()] == [*range(6)]


@too_few_to_calibrate
def test_a_probe_with_no_threshold_never_reports_that_nothing_happened(backbone):
    short = Probe.fit(film("a.mp4", 12), backbone=backbone)
    assert short.detector.calibration.lacks == "units"
    with pytest.raises(TauProbeError, match="Cannot find events"):
        score_pool(short, "a.mp4", "s.csv", events="e.csv")


def test_an_event_goes_on_past_a_short_lull_and_ends_at_a_long_one():
    def spans(step, flagged):
        frames = np.arange(12)
        timeline = Timeline("a", frames, step * frames, frames % 5.0, np.isin(frames, flagged))
        return [(e.start, e.end, e.peak_time) for e in timeline.events()]

    assert spans(0.5, [1, 3, 4, 7, 11]) == [(0.5, 2, 2), (3.5, 3.5, 3.5), (5.5, 5.5, 5.5)]
    assert spans(10, [1, 2, 4]) == [(10, 20, 20), (40, 40, 40)]
    assert spans(1, []) == []


def test_one_long_clip_is_held_out_by_blocks_of_time_and_several_are_held_out_whole():
    def sizes(listed):
        return groups_of(with_features(listed)).leaders.unique_consecutive(return_counts=True)[1]

    assert sizes(frame_rows("a.mp4", range(41))).tolist() == [10, 10, 10, 11]
    assert len(sizes(frame_rows("a.mp4", range(0, 3600, 20)))) == 8
    assert len(sizes(frame_rows("a.mp4", range(41), group="camera 1"))) == 1
    three = [row for name in "abc" for row in frame_rows(f"{name}.mp4", range(41))]
    assert sizes(three).tolist() == [41] * 3


def test_the_boxes_of_numbered_frames_are_held_out_by_clip():
    random = np.random.default_rng(0)
    # Four clips of 15 frames, in each of which two objects change slowly.
    steps = random.normal(0, 0.05, (4, 15, 2, 64)).cumsum(1)
    features = torch.tensor(random.normal(size=(4, 1, 2, 64)) + steps).float().reshape(-1, 64)

    def units(names):
        listed = [Row(f"{n}.jpg::xywh={x},0,9,9", group=f"/{n}.jpg") for n in names for x in (0, 9)]
        order = torch.tensor(names).repeat_interleave(2).argsort(stable=True)
        return len(groups_of(Embeddings.of(features, Rows.of(listed))[order]).leaders.unique())

    assert units(list(range(60))) == 4
    assert units(random.permutation(60).tolist()) == 60


def test_a_saved_probe_still_knows_its_blocks_and_no_other_column():
    listed = [row.with_cell("patient", "P1") for row in frame_rows("a.mp4", range(60))]
    Probe.fit_features(with_features(listed)).save("probe")
    loaded = Probe.load("probe")
    assert loaded.detector.calibration.units == 5
    assert len(groups_of(loaded.detector.model.fitted_images.sample).leaders.unique()) == 5
    assert "P1" not in next(Path("probe").glob("images-*")).read_text()


def test_one_odd_clip_is_not_drift_and_many_are():
    features = torch.randn(200, 24, generator=torch.Generator().manual_seed(0))
    calibration = Detector().fit(features).calibration

    def drifted(listed):
        tally, about = PoolTally(calibration), Rows.of(listed)
        tally.add(np.full(len(listed), 1 / 201), about.paths, about.places())
        return tally.has_drifted()

    assert drifted([Row(f"{number}.png") for number in range(40)]) is True
    assert drifted(frame_rows("a.mp4", range(40))) is None
    assert drifted([Row(f"a.png::xywh={x},0,9,9") for x in range(40)]) is None
    assert drifted(frame_rows("a.mp4", range(0, 600, 15))) is True


@pytest.mark.parametrize("strategy", ["auto", "margin", "random"])
def test_select_never_offers_two_frames_of_one_moment(probe, strategy):
    pool = [film("a.mp4", 30), film("b.mp4", 30, seed=1)]
    options = {"probe": probe, "strategy": strategy, "random_share": 0.3, "fps": 4}
    picks = select(pool, 8, out="first.csv", **options).picks
    picks += select(pool, 6, exclude="first.csv", **options).picks
    assert len(picks) == 14
    for video in pool:
        times = sorted(pick.place()["time"] for pick in picks if pick.path.startswith(video))
        assert np.diff(times).min() >= 2
    assert "time" in rows("first.csv")[0]


def test_select_can_spend_its_budget_in_whole_images(cli, probe_folder):
    boxes = write_photos("images", 10)
    write_every_format(boxes)
    command = "select coco.json --whole-images --budget 5 --probe"
    cli(command, probe_folder)
    cli(command, probe_folder, "--exclude selected.csv --out next.csv")
    offered = [row["path"] for table in ("selected.csv", "next.csv") for row in rows(table)]
    assert sorted(offered) == [f"images/{name}" for name in boxes]
    cli(command, probe_folder, "--format cvat")
    assert {file.read_bytes() for file in Path("selected/images").iterdir()} == {
        Path(path).read_bytes() for path in offered[:5]
    }


@pytest.mark.parametrize("data", ["coco.json", "data.yaml", "Annotations", "boxes.csv"])
def test_corrections_go_into_a_copy_with_all_else_unchanged(data):
    write_every_format(write_photos("images", 3))
    before = {file: file.read_bytes() for file in Path().rglob("*.*") if file.is_file()}
    items = list(Source(data, labelled=True))
    answers = {0: "red", 1: "_junk", 2: items[2].label, 4: "", 5: "pink & <new>"}
    write_rows("l.csv", [{"path": items[n].path, "label": label} for n, label in answers.items()])
    (written,) = write_corrections(data, LabelTable("l.csv"), None)
    assert (written.relabelled, written.removed) == (2, 1)
    expected = [(item.path, answers.get(n) or item.label) for n, item in enumerate(items) if n != 1]
    assert [(i.path, i.label) for i in Source(written.path, labelled=True)] == expected
    assert all(file.read_bytes() == content for file, content in before.items())
    assert write_corrections(data, LabelTable("l.csv"), None) == [written]
    write_rows("l.csv", [{"path": items[0].path, "label": "green"}])
    assert "corrected-2" in write_corrections(data, LabelTable("l.csv"), None)[0].path.name
    assert written.path.exists()


def test_a_corrected_file_differs_in_its_changed_lines_alone():
    boxes = write_photos("images", 2)
    write_every_format(boxes)
    write_json("coco.json", coco_of(boxes) | {"extra": [1.5, None]}, indent=4)
    write_yolo("labels", boxes, end="\r")
    write_rows(
        "l.csv", [{"path": next(iter(Source("coco.json", labelled=True))).path, "label": "red"}]
    )
    write_corrections(
        ["coco.json", "labels", "Annotations", "boxes.csv"], LabelTable("l.csv"), None
    )
    for old, new in [
        ("coco.json", "coco.corrected.json"),
        ("labels/0-00.txt", "labels.corrected/0-00.txt"),
        ("Annotations/0-00.xml", "Annotations.corrected/0-00.xml"),
        ("boxes.csv", "boxes.corrected.csv"),
    ]:
        lines = zip(*(Path(each).read_bytes().split(b"\n") for each in (old, new)), strict=True)
        assert sum(a != b for a, b in lines) == 1
    assert json.loads(Path("coco.corrected.json").read_text())["extra"] == [1.5, None]


def test_small_boxes_get_eight_patches_a_side_and_whole_images_the_backbone_s_own_size(tmp_path):
    import timm
    from timm.models._hub import save_for_hf

    model = timm.create_model("test_vit")
    save_for_hf(model, str(tmp_path / "vit"), safe_serialization=True)
    write_every_format(write_photos("images", 2))
    Image.new("RGB", (400, 400)).save("large.png")

    def side(data, **options):
        found = embed(data, backbone=f"local-dir:{tmp_path / 'vit'}", **options)
        return found.backbone["preprocessing"]["size"][0]

    assert side("coco.json") == 8 * 16
    assert side("coco.json", image_size=64) == 64
    assert side("images") == side("large.png::xywh=0,0,300,300") == 160


def test_a_detection_set_goes_through_audit_and_review_into_a_corrected_file(cli, backbone):
    boxes = write_photos("images", 15)
    Path("images/again.png").write_bytes(Path("images/0-00.png").read_bytes())
    stored = coco_of(boxes | {"again.png": boxes["0-00.png"]})
    wrong, doubled, outside = stored["annotations"][10:13]
    right, wrong["category_id"] = wrong["category_id"], (wrong["category_id"] + 10) % 30
    second = doubled | {"id": 1, "bbox": [*doubled["bbox"][:3], doubled["bbox"][3] - 1]}
    stored["annotations"].append(second)
    outside["bbox"] = [500, 500, 10, 10]
    write_json("coco.json", stored)
    said = cli("audit coco.json --backbone", backbone, warns="1 unreadable").err
    found = {(row["issue"], row["annotation"]) for row in rows("audit.csv")}
    assert found >= {("bad_box", str(outside["id"])), ("wrong_label", str(wrong["id"]))}
    assert [key for issue, key in found if issue == "copy"] == ["1"]

    def answer(session, listener, ready):
        while question := session.state()["question"]:
            chosen = [card["image"] for card in question["cards"] if card["is_chosen"]]
            label = None if question["suggested"] == "_junk" else question["suggested"]
            picture = session.picture(session.path_of(question["image"]), 1000)
            assert max(Image.open(io.BytesIO(picture)).size) == 224  # in its surroundings
            session.answer(question["image"], label, chosen, keep=label is None)

    with mock.patch("tau_probe.serve.label.server.serve", answer):
        cli(said.partition("them: tau-probe ")[2], warns="1 bad boxes")
    wrong["category_id"] = right
    stored["annotations"].remove(second)
    assert json.loads(Path("coco.corrected.json").read_text()) == stored
