"""What laboratories, satellites and cameras produce, written by each format's own library."""

import io
import sys
from pathlib import Path

import numpy as np
import png
import pydicom
import pytest
import tifffile
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from pydicom.pixels import apply_modality_lut, apply_voi_lut
from samples import encoded, picture

from tau_probe import Preprocessing, Probe, TauProbeError, embed
from tau_probe.core.errors import ImageError
from tau_probe.data.decode.images import Page, Stack, decode, may_be_deep, summarise_if_deep
from tau_probe.data.sources import Source
from tau_probe.encode.sample import ImageSample
from tau_probe.jobs.export_resize import Resize

COLOUR = np.asarray(picture("red", np.random.default_rng(0), (60, 44)))
GREY = np.asarray(ImageOps.autocontrast(Image.fromarray(COLOUR).convert("L")))
TWELVE_BITS = np.round(COLOUR * (4095 / 255)).astype(np.uint16)
BANDS = np.dstack([TWELVE_BITS[..., ::-1], *[np.full_like(TWELVE_BITS, 9)] * 2])


def tiff(values, **options):
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def deep_png(values):
    height, width, _ = values.shape
    writer = png.Writer(width, height, greyscale=False, bitdepth=16)
    writer.write(buffer := io.BytesIO(), values.reshape(height, -1))
    return buffer.getvalue()


def dicom(values, model="MONOCHROME2", bits=12, compress=None, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(values, model, bits)
    dataset.update(tags)
    if compress:
        dataset.compress(compress)
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def dng():
    """A grey thumbnail first, then a sensor that saw red on its left and blue on its right."""
    sensor = np.zeros((64, 96), np.uint16)
    sensor[::2, :48:2] = sensor[1::2, 49::2] = 3000
    with tifffile.TiffWriter(buffer := io.BytesIO()) as writer:
        about = [(50706, "B", 4, (1, 4, 0, 0)), (271, "s", 0, "Test"), (272, "s", 0, "Camera")]
        writer.write(np.full((8, 12, 3), 128, np.uint8), subfiletype=1, subifds=1, extratags=about)
        mosaic = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2)), (50717, "H", 1, 4095)]
        writer.write(sensor, photometric="cfa", subfiletype=0, extratags=mosaic)
    return buffer.getvalue()


def shown(content, **options):
    return decode(content, np.asarray, **options).astype(int)


GREY_12 = np.round(GREY * (4095 / 255)).astype(np.uint16)
CT = {"RescaleSlope": 2, "RescaleIntercept": -1000, "WindowCenter": 56, "WindowWidth": 511}
SAME = {  # how it is stored, the options, and what it shows
    "12-bit colour PNG": (lambda: deep_png(TWELVE_BITS), {}, COLOUR),
    "12-bit colour TIFF": (lambda: tiff(TWELVE_BITS, compression="lzw"), {}, COLOUR),
    "float colour TIFF": (lambda: tiff(COLOUR / 255, photometric="rgb"), {}, COLOUR),
    "big-endian": (lambda: tiff(GREY_12, byteorder=">"), {}, GREY),
    "WhiteIsZero": (lambda: tiff(65535 - GREY_12, photometric="miniswhite"), {}, GREY),
    "float WhiteIsZero": (lambda: tiff(1 - GREY / 255, photometric="miniswhite"), {}, GREY),
    "JPEG 2000 TIFF": (lambda: tiff(GREY_12, compression="jpeg2000"), {}, GREY),
    "BigTIFF": (lambda: tiff(TWELVE_BITS, bigtiff=True), {}, COLOUR),
    "turned": (
        lambda: tiff(np.rot90(TWELVE_BITS), extratags=[(274, "H", 1, 6)]),
        {},
        COLOUR,
    ),
    "thermal": (lambda: tiff(29000 + 8 * GREY.astype(np.uint16)), {"window": (29000, 31040)}, GREY),
    "9 bands": (
        lambda: tiff(BANDS, photometric="minisblack", planarconfig="contig"),
        {"bands": (3, 2, 1)},
        COLOUR,
    ),
    "9 planes": (
        lambda: tiff(BANDS.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"),
        {"bands": (3, 2, 1)},
        COLOUR,
    ),
    "OME channels": (
        lambda: tiff(BANDS.transpose(2, 0, 1), ome=True, metadata={"axes": "CYX"}),
        {"bands": (3, 2, 1)},
        COLOUR,
    ),
    "ImageJ channels": (
        lambda: tiff(np.stack([0 * GREY_12, GREY_12]), imagej=True, metadata={"axes": "CYX"}),
        {"bands": (2,)},
        GREY,
    ),
    "RGB and infrared": (
        lambda: tiff(np.dstack([COLOUR, GREY]), photometric="rgb", extrasamples=["unspecified"]),
        {},
        COLOUR,
    ),
    "infrared called alpha": (lambda: tiff(np.dstack([COLOUR, GREY])), {"bands": (4,)}, GREY),
    "DICOM": (lambda: dicom(GREY_12), {}, GREY),
    "MONOCHROME1": (lambda: dicom(4095 - GREY_12, "MONOCHROME1"), {}, GREY),
    "rescale and window": (lambda: dicom(400 + GREY.astype(np.uint16), **CT), {}, GREY),
    "rescale alone": (lambda: dicom(GREY_12, RescaleSlope=1, RescaleIntercept=-1024), {}, GREY),
    "MONOCHROME1 with a window": (
        lambda: dicom(655 - GREY.astype(np.uint16), "MONOCHROME1", **CT),
        {},
        GREY,
    ),
    "RLE": (lambda: dicom(GREY_12, compress=pydicom.uid.RLELossless), {}, GREY),
    "JPEG 2000": (lambda: dicom(GREY_12, compress=pydicom.uid.JPEG2000Lossless), {}, GREY),
    "colour DICOM": (lambda: dicom(COLOUR, "RGB", 8), {}, COLOUR),
    "large ICC profile": (
        lambda: encoded(Image.fromarray(COLOUR), icc_profile=bytes(3 << 20)),
        {},
        COLOUR,
    ),
}


@pytest.mark.parametrize("case", SAME)
def test_it_shows_the_8_bit_picture(case):
    stored, options, expected = SAME[case]
    assert np.abs(shown(stored(), **options) - np.atleast_3d(expected)).max() <= 1


def pillow_tiff(mode, **options):
    picture = Image.fromarray(COLOUR)
    if mode in ("LA", "RGBA"):
        picture.putalpha(Image.fromarray(GREY))
    return encoded(picture.convert(mode), "TIFF", **options)


PREMULTIPLIED = np.dstack([(COLOUR * (GREY[..., None] / 255)).astype(np.uint8), GREY])
ORDINARY_TIFFS = {
    **{
        mode: lambda mode=mode: pillow_tiff(mode, compression="tiff_lzw")
        for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr", "LAB")
    },
    "G3": lambda: pillow_tiff("1", compression="group3"),
    "G4": lambda: pillow_tiff("1", compression="group4"),
    "G4, WhiteIsZero": lambda: pillow_tiff("1", compression="group4", tiffinfo={262: 0}),
    "JPEG": lambda: pillow_tiff("RGB", compression="jpeg"),
    "JPEG, CMYK": lambda: pillow_tiff("CMYK", compression="jpeg"),
    "JPEG, subsampled YCbCr": lambda: tiff(COLOUR, compression="jpeg"),
    "turned": lambda: pillow_tiff("P", tiffinfo={274: 7}),
    "ICC": lambda: pillow_tiff("RGB", icc_profile=bytes(999)),
    "4 bits, WhiteIsZero": lambda: tiff(GREY >> 4, bitspersample=4, photometric="miniswhite"),
    "planar": lambda: tiff(COLOUR.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
    "premultiplied": lambda: tiff(PREMULTIPLIED, photometric="rgb", extrasamples=["assocalpha"]),
}


@pytest.mark.parametrize("case", ORDINARY_TIFFS)
def test_an_ordinary_tiff_shows_as_pillow_reads_it(case):
    content = ORDINARY_TIFFS[case]()
    expected = shown(Image.open(io.BytesIO(content)))
    assert np.abs(shown(content) - expected).max() <= (1 if case == "YCbCr" else 0)
    assert not may_be_deep(content)


@pytest.mark.parametrize("dtype", ["float32", "int16", "int32", "uint16"])
@pytest.mark.parametrize(
    ("byteorder", "compression"), [(">", "lzw"), (">", "zlib"), ("<", "lerc"), ("<", None)]
)
def test_a_deep_tiff_gives_the_values_that_were_written(dtype, byteorder, compression):
    values = (GREY_12.astype(int) - (0 if dtype == "uint16" else 1000)).astype(dtype)
    content = tiff(values, byteorder=byteorder, compression=compression)
    assert np.array_equal(summarise_if_deep(content, lambda raster: raster.values[..., 0]), values)


@settings(max_examples=200)
@given(
    dtype=st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"]),
    photometric=st.sampled_from(["minisblack", "miniswhite", "rgb"]),
    compression=st.sampled_from([None, "lzw", "zlib", "packbits", "zstd", "lerc", "jpeg2000"]),
    byteorder=st.sampled_from("<>"),
    bigtiff=st.booleans(),
    tile=st.sampled_from([None, (16, 16)]),
    planar=st.booleans(),
)
def test_any_tiff_gives_what_tifffile_reads(dtype, photometric, compression, planar, **options):
    values = (COLOUR if photometric == "rgb" else GREY).astype(int)
    values = (values if dtype[0] == "u" else values - 128).astype(dtype)
    unwritable = {"lerc": ["f2"], "jpeg2000": ["u4", "i4", "f2", "f4", "f8"]}
    assume(dtype not in unwritable.get(compression, []))
    assume((compression, options["byteorder"]) != ("lerc", ">"))
    if planar := planar and photometric == "rgb":
        values, options["planarconfig"] = values.transpose(2, 0, 1), "separate"
    content = tiff(values, photometric=photometric, compression=compression, **options)
    expected = tifffile.imread(io.BytesIO(content))
    expected = expected.transpose(1, 2, 0) if planar else np.atleast_3d(expected)
    if photometric == "miniswhite":
        expected = 1 - expected if dtype[0] == "f" else ~expected
    if dtype == "u1":
        assert (shown(content) == expected).all()
    else:
        found = summarise_if_deep(content, lambda raster: raster.values)
        assert found.dtype == expected.dtype
        assert np.array_equal(found, expected)


def test_no_data_in_an_inverted_tiff_is_still_cut_off():
    bordered = np.pad(255 - GREY.astype(np.uint16), 4, constant_values=999)
    content = tiff(bordered, photometric="miniswhite", extratags=[(42113, "s", 0, "999")])
    assert np.array_equal(shown(content, window=(65280, 65535), trim=True)[..., 0], GREY)


def holding(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return dataset


def lookup_table():
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [4096, 0, 12])
    table.add_new("LUTData", "US", (4095 * np.linspace(0, 1, 4096) ** 0.5).astype(int).tolist())
    return [table]


WINDOW = {"WindowCenter": 2000, "WindowWidth": 1500}
VIEWS = {
    "lookup table": {"VOILUTSequence": lookup_table()},
    "table before window": {"VOILUTSequence": lookup_table(), **WINDOW},
    "sigmoid": {"VOILUTFunction": "SIGMOID", **WINDOW},
    "exact": {"VOILUTFunction": "LINEAR_EXACT", "WindowCenter": 2000, "WindowWidth": 8},
    "two windows": {"WindowCenter": [2000, 9], "WindowWidth": [1500, 9]},
}


@pytest.mark.parametrize("model", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("view", VIEWS)
def test_a_dicom_is_shown_as_pydicom_gives_it(view, model):
    content = dicom(GREY_12, model, RescaleSlope=1, RescaleIntercept=0, **VIEWS[view])
    dataset = pydicom.dcmread(io.BytesIO(content))
    levels = apply_voi_lut(apply_modality_lut(dataset.pixel_array, dataset).astype(int), dataset)
    expected = (4095 - levels if model == "MONOCHROME1" else levels) * (255 / 4095)
    assert np.abs(shown(content)[..., 0] - expected).max() <= 0.51


@pytest.mark.parametrize("tags", [{}, WINDOW])
@pytest.mark.parametrize("padding", [0, 4095])
def test_the_padding_of_an_inverted_dicom_is_black(padding, tags):
    inside = 1000 + GREY_12 // 2
    content = dicom(
        np.pad(inside, 4, constant_values=padding), "MONOCHROME1", PixelPaddingValue=padding, **tags
    )
    expected = np.pad(shown(dicom(inside, "MONOCHROME1", **tags))[..., 0], 4)
    assert np.array_equal(shown(content)[..., 0], expected)


def test_each_frame_of_an_enhanced_dicom_has_its_own_settings():
    rescales = [holding(RescaleSlope=1, RescaleIntercept=-offset) for offset in (0, 500)]
    window = holding(WindowCenter=128, WindowWidth=256)
    content = dicom(
        np.stack([GREY, GREY.astype(np.uint16) + 500]),
        PerFrameFunctionalGroupsSequence=[
            holding(PixelValueTransformationSequence=[each]) for each in rescales
        ],
        SharedFunctionalGroupsSequence=[holding(FrameVOILUTSequence=[window])],
    )
    for frame in (0, 1):
        assert np.array_equal(shown(Page(Stack(content), frame, "", ""))[..., 0], GREY)


@pytest.mark.parametrize(
    ("claimed", "message"),
    [
        ({"ImageWidth": 20_000, "ImageLength": 10_000}, "160 megapixels"),
        ({"ImageWidth": 10_000, "ImageLength": 10_000, "SamplesPerPixel": 99}, "4 GiB"),
        ({"TileWidth": 60_000, "TileLength": 60_000}, "4 GiB"),
    ],
)
def test_a_tiffs_size_is_refused_before_it_is_decoded(claimed, message, monkeypatch):
    tifffile.imwrite("a.tif", GREY_12, tile=(16, 16), compression="zlib", metadata=None)
    with tifffile.TiffFile("a.tif", mode="r+") as file:
        for tag, value in claimed.items():
            file.pages.first.tags[tag].overwrite(value)
    monkeypatch.setattr(tifffile.TiffPage, "asarray", None)
    with pytest.raises(ImageError, match=message):
        shown(Path("a.tif").read_bytes())


@pytest.mark.parametrize("compression", [None, "jpeg"])
def test_a_truncated_tiff_is_an_error(compression):
    with pytest.raises(ImageError, match="damaged"):
        shown(tiff(COLOUR, compression=compression)[:-200])


def test_raw_is_developed_not_its_thumbnail():
    developed = shown(dng())
    assert developed.shape == (64, 96, 3)
    assert [developed[32, column].argmax() for column in (20, 76)] == [0, 2]


@pytest.mark.parametrize(
    ("module", "stored", "extra"),
    [
        ("rawpy", dng, "raw"),
        ("pydicom", lambda: dicom(GREY_12), "dicom"),
    ],
)
def test_a_missing_extra_is_named(module, stored, extra, monkeypatch):
    content = stored()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImageError, match=f'`{extra}` extra. Run `pip install "{module}'):
        shown(content)


@pytest.mark.parametrize("count", [4, 9])
def test_undeclared_bands_must_be_chosen(count):
    content = tiff(np.dstack([GREY] * count), photometric="minisblack", planarconfig="contig")
    with pytest.raises(ImageError, match=f"{count} bands.*`bands="):
        shown(content)
    with pytest.raises(ImageError, match=f"band 13, but the image has {count}"):
        shown(content, bands=(13,))


@pytest.mark.parametrize(
    "options", [{"window": "9,1"}, {"window": "a,b"}, {"bands": "0,1,2"}, {"bands": [1, 2]}]
)
def test_bad_options(options):
    with pytest.raises(TauProbeError, match=f"`{next(iter(options))}` takes"):
        Preprocessing(**options)


def frames(count, seed):
    random = np.random.default_rng(seed)
    coarse = random.uniform(29000, 31000, (count, 5, 6)).astype(np.float32)
    bilinear = Image.Resampling.BILINEAR
    return np.stack([np.array(Image.fromarray(each).resize((48, 40), bilinear)) for each in coarse])


def window_of(images):
    return ImageSample([Source(images, labelled=False)]).window(None)


def with_border(values, fill):
    return np.pad(values, [(0, 0), (8, 8), (8, 8)], constant_values=fill)


def test_the_window_ignores_what_was_not_measured():
    clean = frames(20, seed=0)
    assert (expected := window_of(list(clean))) == (28672, 31232)
    hot = clean.copy()
    hot[:, 3, 3], hot[0] = 65535, hot[0] - 20000
    declared = [(42113, "s", 0, "28000")]
    assert window_of(list(hot)) == expected
    assert window_of(list(with_border(clean, np.nan))) == expected
    assert window_of(list(with_border(clean, 0).astype(np.uint16))) == expected
    assert window_of([tiff(v, extratags=declared) for v in with_border(clean, 28000)]) == expected


def test_when_the_window_is_a_usual_one_or_none():
    assert window_of([deep_png(TWELVE_BITS)]) == (0, 4095)
    assert window_of([encoded(Image.fromarray(COLOUR))]) is None
    assert window_of([deep_png(TWELVE_BITS), *[COLOUR] * 20]) is None
    assert window_of([dicom(GREY_12, **CT)]) is None


def test_a_no_data_border_is_cut_off_or_filled_from_the_picture():
    bordered = with_border(GREY[None].astype(np.float32), -9999)[0]
    content = tiff(bordered, extratags=[(42113, "s", 0, "-9999")])
    for mode, expected in (("squash", GREY), ("area", np.pad(GREY, 8, "reflect"))):
        found = Preprocessing(mode=mode, window=(0, 255)).decode(content, np.asarray)
        assert np.array_equal(found[..., 0], expected)


def test_a_probe_learns_one_window_and_keeps_it(cli, backbone):
    Path("train").mkdir()
    for number, frame in enumerate(frames(40, seed=0).astype(np.uint16)):
        tifffile.imwrite(f"train/{number}.tif", frame)
    cli("fit train --precision fp32 --backbone", backbone)
    probe = Probe.load("probe", precision="fp32")
    assert probe.encoder.spec.preprocessing.window == (28672, 31232)
    new = frames(20, seed=1).astype(np.uint16)
    windowed = np.round((new - 28672.0) * (255 / 2560)).astype(np.uint8)
    assert probe.score(list(new)).score == pytest.approx(
        probe.score(list(windowed)).score, abs=0.05
    )
    with pytest.raises(TauProbeError, match="another window"):
        probe.score(embed(list(new + 2000), backbone=backbone))
    with pytest.raises(TauProbeError, match="features or one frame"):
        probe.score(new[0].astype(np.float32))
    cli("fit train --out own --window 0,40000 --backbone", backbone)
    assert Probe.load("own").encoder.spec.preprocessing.window == (0, 40000)


def test_looking_for_a_window_loses_nothing_from_a_stream(backbone):
    probe = Probe.fit(iter(frames(80, seed=0)), backbone=backbone)
    assert (probe.info()["images"], probe.encoder.spec.preprocessing.window) == (80, (28672, 31232))


def test_the_exported_resize_applies_the_window():
    settings = Preprocessing(32, 32, "squash", window=(29500, 30500))
    frame = frames(1, seed=0)[0]
    found = Resize(settings)(torch.from_numpy(np.dstack([frame] * 3))[None])[0].numpy()
    assert np.abs(found - settings.pixels(tiff(frame))).max() <= 1
