"""Images and folders as people really have them."""

import os
import shutil
import struct
import tempfile
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from expected import own_weights
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from samples import encoded, files, picture, rows

from tau_probe import Preprocessing, Probe, TauProbeError, score_pool
from tau_probe.core.errors import ImageError
from tau_probe.data.decode.images import decode
from tau_probe.data.folders import walk
from tau_probe.data.sources import Source
from tau_probe.encode.sample import ImageSample

PHOTO = picture("red", np.random.default_rng(0), (60, 44))
GREY = ImageOps.autocontrast(PHOTO.convert("L"))
LEVELS = np.asarray(GREY)


def turned(image, kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(image.transpose(Image.Transpose.ROTATE_90), kind, exif=exif.tobytes())


def ink_on_nothing():
    drawing = Image.new("RGBA", GREY.size)
    drawing.putalpha(ImageOps.invert(GREY))
    return encoded(drawing)


SAME = {  # how it is stored, what it shows, and the mean error allowed
    "rotated": (lambda: turned(PHOTO, "PNG"), PHOTO, 0),
    "rotated grey tiff": (lambda: turned(GREY, "TIFF"), GREY, 0),
    "broken exif": (lambda: encoded(PHOTO, exif=b"Exif\0\0junk"), PHOTO, 0),
    "16-bit": (lambda: encoded(Image.fromarray(LEVELS.astype(np.uint16) * 257)), GREY, 0),
    "12-bit": (
        lambda: encoded(Image.fromarray((LEVELS * (4095 / 255)).astype(np.uint16))),
        GREY,
        0,
    ),
    "float": (lambda: encoded(Image.fromarray(LEVELS / np.float32(255)), "TIFF"), GREY, 0),
    "transparent": (ink_on_nothing, GREY, 0),
    "cmyk": (lambda: encoded(PHOTO.convert("CMYK"), "JPEG", quality=95), PHOTO, 3),
    "palette": (lambda: encoded(PHOTO.quantize()), PHOTO, 3),
    "avif": (lambda: encoded(PHOTO, "AVIF", quality=95), PHOTO, 3),
}


@pytest.mark.parametrize("case", SAME)
def test_it_decodes_as_a_viewer_shows_it(case):
    stored, shown, allowed = SAME[case]
    error = decode(stored(), np.asarray).astype(int) - np.asarray(shown.convert("RGB"))
    assert np.abs(error).mean() <= allowed


def test_heic():
    import pillow_heif

    pillow_heif.from_pillow(PHOTO).save("a.heic", quality=95)
    assert (
        np.abs(decode(Path("a.heic").read_bytes(), np.asarray) - np.asarray(PHOTO, int)).mean() < 3
    )


def claiming_size(width, height):
    data = bytearray(encoded(PHOTO))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (encoded(PHOTO, "JPEG")[:-200], "damaged"),
        (b"<html>404", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS"),
        (claiming_size(20_000, 10_000), "160 megapixels"),
    ],
    ids=["empty", "truncated", "html", "lfs", "huge"],
)
def test_a_broken_file_names_its_cause(content, reason):
    with pytest.raises(ImageError, match=reason):
        decode(content, np.asarray)


def test_a_thin_image():
    assert (Preprocessing()(Image.new("RGB", (2000, 1), "red")) == (255, 0, 0)).all()


def test_every_form_in_memory_scores_alike(probe):
    array = np.array(PHOTO)
    forms = [PHOTO, encoded(PHOTO), array, torch.from_numpy(array).permute(2, 0, 1), array[None]]
    forms += [array / 255, array.astype(np.int64), array.astype(np.uint16) * 257]
    assert probe.score(forms).score == pytest.approx([probe.score(PHOTO).score[0]] * 8, abs=1e-2)
    with pytest.raises(TauProbeError, match="look normalised"):
        probe.score((array / 255 - 0.45) / 0.22)


@pytest.mark.parametrize("white", [1, 255])
@pytest.mark.parametrize("channels", [1, 3])
def test_floats_that_a_resize_took_out_of_range_count_as_clipped(white, channels, probe):
    sharp = torch.rand(4, channels, 9, 9, generator=torch.Generator().manual_seed(0)).round()
    batch = torch.nn.functional.interpolate(white * sharp, (40, 40), mode="bicubic")
    assert batch.max() > 1.25 * white
    assert np.array_equal(probe.embed(batch).features, probe.embed(batch.clip(0, white)).features)
    if channels == 3:
        assert ImageSample([Source(batch, labelled=False)]).window(None) == (0, white)


def test_odd_names_get_distinct_rows_that_open(probe):
    names = [
        "=1+1.png",
        "a/x.png",
        "b/x.png",
        "cafe\u0301.png",
        os.fsdecode(b"caf\xe9.png"),
        "UP.JPG",
        "bare",
    ]
    for name in [*names, ".hidden/x.png", "__MACOSX/._x.png", "Thumbs.db"]:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(encoded(PHOTO))
    Path("a/loop").symlink_to("..")
    with open("big.png", "wb") as file:
        file.truncate(2 << 30)
    summary = score_pool(probe, ".", ".hidden/scores.csv", root=".")
    table = {row["path"]: row["error"] for row in rows(".hidden/scores.csv")}
    assert "limit of 1 GiB" in table.pop("big.png")
    assert table == dict.fromkeys(["./=1+1.png", *names[1:]], "")
    assert summary.passed_over == {"hidden or system file": 3, "link to a folder listed already": 1}


NAMES = st.sampled_from(["a", "b", "a b", "é", ".git", "a.b"])


@given(st.sets(st.lists(NAMES, min_size=1, max_size=3).map("/".join), max_size=8))
def test_the_walk_lists_each_visible_image_once_in_order(stems):
    with tempfile.TemporaryDirectory() as root:
        for stem in stems:
            (path := Path(root, f"{stem}.png")).parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        found = [item.path for item in walk(root, Counter())]
    assert found == sorted(f"{root}/{stem}.png" for stem in stems if ".git" not in stem)


@own_weights
def test_a_linked_class_takes_the_name_of_its_link(data, backbone):
    Path("train").mkdir()
    for name, target in (("sky", "blue"), ("grass", "green")):
        Path("train", name).symlink_to(data.train / target)
    assert Probe.fit("train", backbone=backbone).classes == ["grass", "sky"]


@pytest.mark.parametrize(
    ("copies", "message"),
    [
        (["train/a/0.png", "val/a/1.png"], "data set root"),
        (["cat/0.png", "1.png"], "loose images"),
        (["cat/0.png", "dog/0.png"], "two labels"),
        (["cat/0.png", "Cat/1.png"], "differ only in case"),
    ],
)
def test_folder_mistakes_stop_fit_but_not_score(copies, message, data, backbone, probe):
    for copy in map(Path("set").joinpath, copies):
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(files(data.test)[int(copy.stem)], copy)
    with pytest.raises(TauProbeError, match=message):
        Probe.fit("set", backbone=backbone)
    assert probe.score("set").error == ["", ""]


def test_features_that_are_not_finite(feature_probe):
    features = np.ones((3, 24))
    features[1, 0] = np.nan
    assert [bool(e) for e in feature_probe.score_features(features).error] == [False, True, False]
    with pytest.raises(TauProbeError, match="NaN or infinite"):
        Probe.fit_features(features)
