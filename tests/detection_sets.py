"""One made-up detection set, in each format."""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from samples import COLOURS, picture, write_rows

SIZE = (160, 100)
NAMES = list(COLOURS)


def write_photos(folder, count, seed=0, names=NAMES):
    """Return each photo's boxes: a class, and then x, y, width and height."""
    random, boxes = np.random.default_rng(seed), {}
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        photo, own = Image.new("RGB", SIZE, "grey"), []
        for place in range(3):
            name = names[(number + place) % len(names)]
            x, y, width, height = random.integers([0, 0, 20, 20], [10, 40, 36, 50]).tolist()
            photo.paste(picture(name, random, (width, height)), (x + 52 * place, y))
            own.append((name, x + 52 * place, y, width, height))
        boxes[f"{seed}-{number:02d}.png"] = own
        photo.save(Path(folder, f"{seed}-{number:02d}.png"))
    return boxes


def coco_of(boxes):
    """With sparse ids, images out of order, and Roboflow's parent category."""
    ids = {name: 10 * number + 3 for number, name in enumerate([*NAMES, "noise"])}
    categories = [{"id": 0, "name": "things", "supercategory": "none"}]
    categories += [{"id": number, "name": name} for name, number in ids.items()]
    images, annotations = [], []
    for number, (file, own) in enumerate(reversed(boxes.items())):
        images.append({"id": 7 * number, "file_name": file, "width": SIZE[0], "height": SIZE[1]})
        for name, *bbox in own:
            about = {"image_id": 7 * number, "category_id": ids[name], "bbox": bbox, "iscrowd": 0}
            annotations.append({"id": 100 + len(annotations), **about})
    return {"info": {}, "categories": categories, "images": images, "annotations": annotations}


def write_json(path, stored, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(stored, **options))
    return str(path)


def write_yolo(folder, boxes, end=""):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for file, own in boxes.items():
        lines = []
        for name, x, y, width, height in own:
            shares = np.array([x + width / 2, y + height / 2, width, height]) / (SIZE * 2)
            lines.append(f"{NAMES.index(name)} {' '.join(f'{v:.6f}' for v in shares)}{end}\n")
        Path(folder, file).with_suffix(".txt").write_text("".join(lines))


def write_voc(folder, boxes, size=SIZE):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for file, own in boxes.items():
        text = "<annotation>\n <!-- ours -->\n <filename>old name.jpg</filename>\n"
        text += f" <size><width>{size[0]}</width><height>{size[1]}</height></size>\n"
        for name, x, y, width, height in own:
            corners = {"xmin": x + 1, "ymin": y + 1, "xmax": x + width, "ymax": y + height}
            cells = "".join(f"<{tag}>{value}</{tag}>" for tag, value in corners.items())
            part = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"
            text += f" <object>{part}<name>{name}</name><bndbox>{cells}</bndbox></object>\n"
        Path(folder, file).with_suffix(".xml").write_text(text + "</annotation>\n")


def write_box_table(path, boxes, folder="images"):
    records = [
        {"filename": f"{folder}/{file}", "width": SIZE[0], "height": SIZE[1], "class": name}
        | {"xmin": x, "ymin": y, "xmax": x + width, "ymax": y + height}
        for file, own in boxes.items()
        for name, x, y, width, height in own
    ]
    write_rows(path, records)


def write_every_format(boxes):
    """Beside `images/`. Return the paths to pass."""
    write_json("coco.json", coco_of(boxes))
    write_yolo("labels", boxes)
    Path("data.yaml").write_text(f"path: /elsewhere\ntrain: images\nnames: {NAMES}\n")
    write_voc("Annotations", boxes)
    write_box_table("boxes.csv", boxes)
    return ["coco.json", "data.yaml", "Annotations", "boxes.csv"]
