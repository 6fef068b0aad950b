"""CVAT: a label list and optional suggestions out; "CVAT for images" or ImageNet back."""

import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO
from xml.etree import ElementTree as ET

from tau_probe.labels.records import Annotation, ToolBatch

ANNOTATIONS = "annotations.xml"
SYNSETS = "synsets.txt"  # the classes of an ImageNet export that has no images


def write(folder: Path, batch: ToolBatch) -> None:
    labels = [{"name": name, "type": "tag", "attributes": []} for name in batch.classes]
    (folder / "cvat_labels.json").write_text(json.dumps(labels, indent=1))
    if not batch.suggest:
        return
    root = ET.Element("annotations")
    ET.SubElement(root, "version").text = "1.1"
    # CVAT numbers frames in name order, which is rank order, and falls back on those numbers.
    for number, copy in enumerate(batch.copies):
        width, height = map(str, copy.size)
        image = ET.SubElement(
            root, "image", id=str(number), name=copy.name, width=width, height=height
        )
        if copy.pick.predicted is not None:
            ET.SubElement(image, "tag", label=copy.pick.predicted, source="auto")
    with zipfile.ZipFile(folder / "suggestions.zip", "w") as archive:
        archive.writestr(ANNOTATIONS, ET.tostring(root, "utf-8", xml_declaration=True))


def read(file: IO[bytes]) -> Iterator[Annotation]:
    for image in ET.parse(file).iter("image"):
        yield Annotation(
            image.attrib["name"], tuple(tag.attrib["label"] for tag in image.iter("tag"))
        )


def read_imagenet(synsets: str, subsets: Iterable[str]) -> Iterator[Annotation]:
    """Each line of a subset is a name, in quotes if it has spaces, and then class numbers."""
    classes = [line.strip() for line in synsets.splitlines() if line.strip()]
    for line in filter(None, (line.strip() for text in subsets for line in text.splitlines())):
        name = re.sub(r"(\s+\d+)+$", "", line)
        labels = tuple(classes[int(number)] for number in line[len(name) :].split())
        yield Annotation(name.replace('"', ""), labels)
