import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from detection_sets import (
    NAMES,
    SIZE,
    coco_of,
    write_every_format,
    write_json,
    write_photos,
    write_voc,
    write_yolo,
)
from PIL import Image, ImageOps
from samples import write_rows

from tau_probe import TauProbeError, TauProbeWarning
from tau_probe.data.decode import images
from tau_probe.data.fetch import read_content
from tau_probe.data.items import Item
from tau_probe.data.pictures import as_shown
from tau_probe.data.sources import Source


def listed(data, labelled=True, **options):
    return list(Source(data, labelled=labelled, **options))


def brief(items):
    return [(os.path.basename(item.ref.file), item.label, *item.ref.box) for item in items]


def flat(boxes):
    return [(file, *box) for file, own in boxes.items() for box in own]


def seen(item):
    return np.asarray(images.decode(read_content(item), Image.Image.copy))


def one_image(annotations, size=SIZE, file="images/0-00.png"):
    stored = coco_of({file: []})
    stored["images"][0].update(width=size[0], height=size[1])
    stored["annotations"] = [
        {"id": number, "image_id": 0, "category_id": 3, **each}
        for number, each in enumerate(annotations)
    ]
    return write_json("coco.json", stored)


def test_every_format_gives_the_same_rows():
    boxes = write_photos("images", 4)
    for data in [*write_every_format(boxes), "labels", "."]:
        items = listed(data)
        assert brief(items) == flat(boxes), data
        assert {item.group for item in items} == {os.path.abspath(f"images/{f}") for f in boxes}
        assert not any(item.label for item in listed(data, labelled=False))
    ids = [[i.place()["annotation"] for i in listed(d)][:2] for d in ("coco.json", "boxes.csv")]
    assert ids == [["109", "110"], ["2", "3"]]


def test_a_box_is_cut_exactly_and_shown_in_its_surroundings():
    pixels = np.random.default_rng(0).integers(0, 255, (300, 400, 3), np.uint8)
    Image.fromarray(pixels).save("a.png")
    assert np.array_equal(seen(Item("a.png::xywh=100,120,40,20")), pixels[120:140, 100:140])
    assert np.array_equal(seen(Item("a.png::xywh=0,290,40,12")), pixels[290:, :40])
    shown = images.decode(as_shown(read_content(Item("a.png::xywh=140,130,120,40"))), np.asarray)
    assert np.array_equal(shown[100:140, 60:180], pixels[130:170, 140:260])
    assert np.array_equal(shown[:50], pixels[30:80, 80:320])
    assert shown[99, 100].tolist() == [0, 230, 255]


def test_an_image_is_decoded_once_for_all_its_boxes(probe):
    write_every_format(write_photos("images", 12))
    with mock.patch.object(images, "_loaded", wraps=images._loaded) as loaded:
        scores = probe.score("coco.json")
    assert (len(scores), loaded.call_count, any(scores.error)) == (36, 12, False)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("tool_follows_exif", [True, False])
def test_a_box_finds_its_object_in_a_rotated_photo(orientation, tool_follows_exif):
    stored = Image.new("RGB", SIZE)
    stored.paste("white", (10, 20, 50, 40))
    photos = {"a.png": orientation, "sideways.png": 6}
    coco = coco_of(dict.fromkeys(photos, ()))
    for about in coco["images"]:
        exif = Image.Exif()
        exif[274] = photos[about["file_name"]]
        stored.save(about["file_name"], exif=exif)
        as_seen = Image.open(about["file_name"])
        as_seen = ImageOps.exif_transpose(as_seen) if tool_follows_exif else as_seen
        left, top, right, bottom = as_seen.getbbox()
        about["width"], about["height"] = as_seen.size
        bbox = [left, top, right - left, bottom - top]
        coco["annotations"].append({"image_id": about["id"], "category_id": 3, "bbox": bbox})
    for item in listed(write_json("coco.json", coco)):
        left, top, right, bottom = ImageOps.exif_transpose(Image.open(item.ref.file)).getbbox()
        assert item.ref.box == (left, top, right - left, bottom - top)
        assert (seen(item)[..., 0] == 255).sum() == 40 * 20


def test_a_bad_box_is_a_row_with_its_reason_and_the_rest_are_read():
    write_photos("images", 1)
    cases = {
        "": {"bbox": [-3, 90, 20, 13]},
        "the box is empty": {"bbox": [5, 5, 0, 9]},
        "box is empty": {"bbox": [50, 50, -10, -10]},
        "outside its image of 160 x 100": {"bbox": [300, 5, 10, 10]},
        "outside": {"bbox": [-40, 5, 50, 10]},
        "not four numbers": {"bbox": [1, 2, "x", 4]},
        "four numbers": {"bbox": [1, 2, float("nan"), 4]},
        "category 99 is not listed": {"bbox": [1, 2, 3, 4], "category_id": 99},
    }
    items = listed(one_image(cases.values()))
    assert (items[0].ref.box, items[0].error) == ((0, 90, 17, 10), "")
    for number, (item, reason) in list(enumerate(zip(items, cases, strict=True)))[1:]:
        assert item.error.startswith(f"annotation {number}: ")
        assert reason in item.error
    (resized,) = listed(one_image([{"bbox": [1, 2, 30, 40]}], size=(320, 200)))
    assert "annotated at 320 x 200 pixels, and the image has 160 x 100" in resized.error
    with pytest.raises(TauProbeError, match="outside its image"):
        seen(Item("images/0-00.png::xywh=150,0,40,40"))


def test_polygons_become_boxes_and_crowds_and_empty_images_are_counted():
    boxes = write_photos("images", 3)
    stored = coco_of(boxes | {"0-02.png": []})
    stored["annotations"][0].update(bbox=[], segmentation=[[5, 9, 30, 4, 20, 40], [60, 8] * 3])
    stored["annotations"][1].update(iscrowd=1, segmentation={"counts": "", "size": SIZE})
    source = Source(write_json("coco.json", stored), labelled=True)
    assert [item.ref.box for item in source][3:] == [(5, 4, 55, 36), boxes["0-01.png"][2][1:]]
    assert source.passed_over == {"crowd box": 1, "image with no box": 1}

    Path("labels").mkdir()
    lines = "\ufeff0 0.1 0.2 0.5 0.1 0.3 0.9 0.2 0.5\r\n\r\n1 0.5 0.5\r\n2 0.5 0.5 0.25 0.5"
    Path("labels/0-00.txt").write_bytes(lines.encode())
    Path("labels/0-01.txt").touch()
    source = Source("labels", labelled=True)
    polygon, bad, box = source
    assert (polygon.ref.box, box.ref.box, box.label) == ((16, 10, 64, 80), (60, 25, 40, 50), "2")
    assert bad.error == "annotation 3: the line is not a class and a box"
    assert source.passed_over == {"image with no box": 2}


@pytest.mark.parametrize(
    ("file", "folder"),
    [
        ("train/_annotations.coco.json", "train"),
        ("annotations/instances_val2017.json", "val2017"),
        ("annotations/instances_default.json", "images/default"),
        ("export/labels.json", "export/data"),
    ],
)
def test_coco_s_images_are_found_where_tools_put_them(file, folder):
    boxes = write_photos(folder, 2)
    assert brief(listed(write_json(file, coco_of(boxes)))) == flat(boxes)
    shutil.move(folder, "moved")
    write_json(file, coco_of({f"C:\\work\\{name}": own for name, own in boxes.items()}))
    assert brief(listed(file, root="moved")) == flat(boxes)
    with pytest.raises(TauProbeError, match="Give their folder as `root`"):
        listed(file)


@pytest.mark.parametrize("layout", ["roboflow", "ultralytics", "no description", "lists", "voc"])
def test_a_fit_reads_the_training_split_and_a_pool_is_all_of_them(layout):
    boxes = {}
    for seed, split in enumerate(("train", "val")):
        place = {"roboflow": f"set/{split}/{{}}", "voc": "set/{}"}.get(layout, f"set/{{}}/{split}")
        boxes[split] = write_photos(place.format("images"), 2, seed)
        if layout == "voc":
            write_voc("set/Annotations", boxes[split])
            Path("set/ImageSets/Main").mkdir(parents=True, exist_ok=True)
            Path(f"set/ImageSets/Main/{split}.txt").write_text(f"{seed}-00\n{seed}-01\n")
        else:
            write_yolo(place.format("labels"), boxes[split])
            lines = (f"./images/{split}/{name}\n" for name in boxes[split])
            Path(f"set/{split}.txt").write_text("".join(lines))
    entry = {"roboflow": "../{}/images", "ultralytics": "images/{}", "lists": "{}.txt"}.get(layout)
    if entry:
        names = "".join(f"  {number}: {name}\n" for number, name in enumerate(NAMES))
        splits = "".join(f"{name}: {entry.format(name)}\n" for name in ("train", "val", "test"))
        Path("set/data.yaml").write_text(f"{splits}names:\n{names}")
    Path("set/classes.txt").write_text("\n".join(NAMES))
    for data in ["set", "set/data.yaml"][: 2 if entry else 1]:
        with pytest.warns(TauProbeWarning, match=f"only the split train .* {data}::val"):
            assert brief(listed(data)) == flat(boxes["train"])
        assert brief(listed(f"{data}::val")) == flat(boxes["val"])
        assert len(listed(data, labelled=False)) == 12
        with pytest.raises(TauProbeError, match="It has train, val"):
            listed(f"{data}::dev")


def test_a_folder_of_images_stays_whole_images_and_names_its_boxes():
    boxes = write_photos("photos", 2)
    write_voc("photos", boxes)
    with pytest.warns(TauProbeWarning, match=r"For its boxes, pass 'photos/\*.xml'"):
        assert len(listed("photos")) == 2
    assert brief(listed("photos/*.xml")) == brief(listed(sorted(Path().glob("*/*.xml"))))
    assert brief(listed("photos/*.xml")) == flat(boxes)
    Path("photos/0-00.xml").write_text("<annotation><object>")
    assert [bool(item.error) for item in listed("photos/*.xml")] == [True, False, False, False]


def test_a_detector_s_predictions_are_a_pool_and_never_labels():
    boxes = write_photos("val", 2)
    stored, expected = coco_of(boxes), [box[2:] for box in flat(boxes)]
    results = [each | {"score": 0.9, "id": None} for each in stored["annotations"]]
    write_json("runs/results.json", results)
    with pytest.raises(TauProbeError, match="by id alone"):
        listed("runs/results.json", labelled=False)
    write_json("val/truth.json", stored)
    write_yolo("runs/predict/labels", boxes, end=" 0.87")
    stems = {each["id"]: Path(each["file_name"]).stem for each in stored["images"]}
    write_json(
        "runs/named.json", [each | {"image_id": stems[each["image_id"]]} for each in results]
    )
    pools = {"runs/results.json::val/truth.json": None, "runs/results.json": "val"}
    for pool, root in (pools | {"runs/named.json": "val", "runs/predict/labels": "val"}).items():
        assert [item.ref.box for item in listed(pool, labelled=False, root=root)] == expected
        with pytest.raises(TauProbeError, match="a detector's predictions"):
            listed(pool, root=root)
    write_json("val/other.json", stored)
    with pytest.raises(TauProbeError, match="Say which"):
        listed("runs/results.json", labelled=False, root="val")


@pytest.mark.parametrize(
    "cells",
    [
        {"x": 40, "y": 25, "w": 80, "h": 50},
        {"Left": "40,0", "Top": 25, "Width": 80, "Height": 50},
        {"x1": 40, "y1": 25, "x2": 120, "y2": 75},
        {"XMin": 0.25, "XMax": 0.75, "YMin": 0.25, "YMax": 0.75},
        {"x_center": 0.5, "y_center": 0.5, "width": 0.5, "height": 0.5},
    ],
)
def test_a_table_s_box_columns(cells):
    write_photos(".", 2)
    records = [{"path": "0-00.png", "label": "a", "camera": "x"} | cells]
    write_rows("t.csv", [*records, records[0] | dict.fromkeys(cells, "") | {"path": "0-01.png"}])
    source = Source("t.csv", labelled=True)
    (item,) = source
    assert (item.path, item.label) == ("0-00.png::xywh=40,25,80,50", "a")
    assert item.user_cells() == {"camera": "x", "annotation": "2"}
    assert source.passed_over == {"image with no box": 1}


def test_ambiguous_box_columns_are_named_and_a_label_table_has_none():
    write_photos(".", 1)
    write_rows("t.csv", [{"path": "0-00.png", "x": 0.5, "y": 0.5, "w": 0.2, "h": 0.2}])
    with pytest.raises(TauProbeError, match="the centre or the top left"):
        listed("t.csv")
    write_rows("t.csv", [{"path": "0-00.png", "label": "a", "bbox": "[1, 2, 30, 40]"}])
    with pytest.warns(TauProbeWarning, match="could be two corners"):
        listed("t.csv")
    ours = {"path": "0-00.png", "label": "a", "picked": "", "hash": ""}
    write_rows("t.csv", [ours | {"x": 1, "y": 2, "w": 30, "h": 40}])
    assert listed("t.csv")[0].path == "0-00.png"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"images": [', "as JSON"),
        ("a.json", '{"path": ["a.png"]}', "not COCO's JSON: it lacks 'images'"),
        ("a.json", "[1, 2]", "not COCO's JSON"),
        ("a.yaml", "train: [", "as YAML"),
        ("a.yaml", "lr: 0.1", "not a YOLO data set"),
        ("a.yaml", "train: gone\nnames: [a]", "gone does not exist"),
    ],
)
def test_a_wrong_file_gets_a_clear_error(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(TauProbeError, match=message):
        listed(name)
