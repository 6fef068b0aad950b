import os
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
from PIL import Image
from samples import write_rows
from videos import number_in, numbered, write_video

from tau_probe import TauProbeError
from tau_probe.core.errors import ImageError
from tau_probe.data.decode.images import decode
from tau_probe.data.fetch import hash_or_empty, read_content
from tau_probe.data.items import Item
from tau_probe.data.sources import Source

ALL = float("inf")
FORMATS = {
    "mp4": ("a.mp4", "libx264", None),
    "open GOP": ("a.mp4", "libx264", {"g": "12", "x264-params": "open-gop=1:scenecut=0:b-adapt=0"}),
    "mkv": ("a.mkv", "libx264", None),
    "transport stream": ("a.ts", "libx264", None),
    "avi with B-frames": ("a.avi", "libx264", None),
    "xvid": ("a.avi", "mpeg4", {"g": "12"}),
    "mjpeg": ("a.avi", "mjpeg", {}),
    "hevc": ("A.MOV", "libx265", {"x265-params": "keyint=12:log-level=none"}),
    "webm": ("a.webm", "libvpx-vp9", {"g": "12", "deadline": "realtime"}),
    "mpeg-2": ("a.mpg", "mpeg2video", {"g": "12", "bf": "2"}),
}


def clip(path="a.mp4", count=60, **options):
    return write_video(path, map(numbered, range(count)), **options)


def listed(data, fps=None, labelled=False):
    return list(Source(data, labelled=labelled, fps=fps))


def seen(item, **options):
    return decode(read_content(item), Image.Image.copy, **options)


def times(items):
    return [item.place()["time"] for item in items]


@pytest.mark.parametrize("kind", FORMATS)
def test_each_frame_is_the_one_that_its_path_names_in_any_order(kind):
    path, codec, options = FORMATS[kind]
    items = listed(clip(path, rate=25, codec=codec, options=options), ALL)
    assert [item.path for item in items] == [f"{path}::{n}" for n in range(60)]
    assert times(items) == pytest.approx(np.arange(60) / 25)
    order = [*range(0, 60, 5), *np.random.default_rng(0).permutation(60), 59, 59, 0]
    assert [number_in(seen(items[n])) for n in order] == order


def test_two_frames_a_second_are_taken_and_the_clip_is_their_group():
    Path("pool/cats").mkdir(parents=True)
    clip("pool/cats/a.mp4")
    Path("pool/cats/code.ts").write_text("export const a = 1;\n" * 40)
    items = listed("pool", labelled=True)
    assert [item.path for item in items] == [f"pool/cats/a.mp4::{n}" for n in range(0, 60, 5)]
    assert {(item.label, item.group) for item in items} == {
        ("cats", os.path.abspath("pool/cats/a.mp4"))
    }
    assert times(listed("pool", 0.4)) == [0, 2.5, 5]
    assert len({hash_or_empty(item) for item in items} - {""}) == len(items)
    with pytest.raises(TauProbeError, match="above 0"):
        listed("pool", 0)


def test_rounded_timestamps_lose_no_frame_at_the_video_s_own_rate():
    clip("a.mkv", rate=30)
    assert len(listed("a.mkv", 30)) == 60
    assert [item.ref.frame for item in listed("a.mkv", 10)] == list(range(0, 60, 3))


def test_a_variable_rate_is_sampled_by_time():
    stamps = [7000, 7100, 7200, 7300, 7600, 12000, 12040, 12080, 12500]
    items = listed(clip("a.mkv", len(stamps), times=stamps))
    assert times(items) == [0, 0.6, 5, 5.5]
    assert [number_in(seen(item)) for item in items] == [0, 4, 5, 8]


def test_a_table_names_whole_videos_or_single_frames():
    clip()
    records = [{"path": "a.mp4::7", "label": "x"}, {"path": clip("b.mp4", 10), "label": "y"}]
    write_rows("t.csv", records)
    for data in ("t.csv", pandas.DataFrame(records)):
        items = listed(data, labelled=True)
        assert [(i.path, i.label) for i in items] == [
            ("a.mp4::7", "x"),
            ("b.mp4::0", "y"),
            ("b.mp4::5", "y"),
        ]
        assert times(items) == [0.7, 0, 0.5]
    with pytest.raises(ImageError, match="no frame 60: the video has 60"):
        seen(Item("a.mp4::60"))
    assert seen(Item("a.mp4::7::xywh=20,20,10,20")).size == (10, 20)


@pytest.mark.parametrize(
    ("rotation", "turn"),
    [
        ((90, False), np.rot90),
        ((180, False), lambda a: np.rot90(a, 2)),
        ((-90, False), lambda a: np.rot90(a, -1)),
        ((0, True), np.fliplr),
        ((90, True), lambda a: np.fliplr(np.rot90(a))),
    ],
)
def test_a_phone_s_rotation_is_honoured(rotation, turn):
    clip(count=6, rotation=rotation)
    found, expected = np.asarray(seen(Item("a.mp4::5")), float), turn(numbered(5))
    assert found.shape == expected.shape
    assert np.abs(found - expected).mean() < 8


@pytest.mark.parametrize("path", ["a.mp4", "a.mkv", "a.avi"])
def test_a_cut_off_file_gives_its_good_frames_and_then_an_error(path):
    noise = np.random.default_rng(0).integers(0, 40, (100, 48, 128, 3))
    frames = [np.abs(numbered(n) - noise[n]).astype(np.uint8) for n in range(100)]
    options = {"codec": "mpeg4", "options": {"qmax": "3"}} if path == "a.avi" else {}
    write_video(path, frames, **options, movflags="faststart")
    assert not any(item.error for item in listed(path, ALL))
    whole = Path(path).read_bytes()
    Path(path).write_bytes(whole[: len(whole) // 2])
    *good, last = listed(path, ALL)
    assert 25 < len(good) < 60
    assert [number_in(seen(item)) for item in good] == list(range(len(good)))
    assert (last.path, last.error) == (f"{path}::{len(good)}", "the video is cut off here")


def test_frames_built_on_a_damaged_one_are_errors_until_the_next_key_frame():
    import av

    clip(options={"g": "20", "bf": "0", "x264-params": "scenecut=0"})
    with av.open("a.mp4") as container:
        packet = list(container.demux())[25]
        start, size = packet.pos, packet.size
    with open("a.mp4", "r+b") as file:
        file.seek(start)
        file.write(b"\xff" * size)
    failed = []
    for item in listed("a.mp4", ALL):
        try:
            assert number_in(seen(item)) == item.ref.frame
        except ImageError:
            failed.append(item.ref.frame)
    assert failed == list(range(25, 40))


def test_what_is_no_video_gets_one_row_with_the_reason(monkeypatch):
    clip("real.mp4")
    Path("empty.mp4").touch()
    Path("no-table.mp4").write_bytes(Path("real.mp4").read_bytes()[:1500])
    Path("list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    for name in ("empty.mp4", "no-table.mp4", "list.mp4"):
        (item,) = listed(name)
        assert "damaged" in item.error
    monkeypatch.setitem(sys.modules, "av", None)
    assert "`video` extra" in listed("real.mp4")[0].error


def test_a_thermal_video_keeps_its_depth():
    frames = [np.full((16, 16), 30_000 + 10 * n, np.uint16) for n in range(3)]
    write_video("a.mkv", frames, codec="ffv1", options={})
    levels = [
        seen(item, window=(30_000, 30_020)).getpixel((0, 0))[0] for item in listed("a.mkv", ALL)
    ]
    assert levels == [0, 128, 255]


def test_a_changed_file_is_read_afresh():
    before = hash_or_empty(Item(f"{clip()}::3"))
    assert number_in(seen(Item("a.mp4::3"))) == 3
    write_video("a.mp4", map(numbered, range(100, 110)))
    assert number_in(seen(Item("a.mp4::3"))) == 103
    assert hash_or_empty(Item("a.mp4::3")) != before
