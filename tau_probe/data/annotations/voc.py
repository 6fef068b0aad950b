"""Pascal VOC: an XML file for each image."""

import re
from pathlib import Path
from xml.etree import ElementTree as ET

from tau_probe.core.errors import TauProbeError, brief, require
from tau_probe.data.boxes import GivenBox, around, declared_size, numbers
from .base import AnnotatedImage, Changes, first_text, read_file
from .sidecars import Sidecars


class Voc(Sidecars):
    """A box's id is its place in its file, from 1."""

    suffix = ".xml"

    @staticmethod
    def recognises(file: Path) -> bool:
        return re.search(r"<annotation[\s>]", first_text(file)) is not None

    def read(self, file: Path, image: str) -> AnnotatedImage:
        root = _parsed(file)
        # The XML file's own name comes first: `filename` is often from before a renaming.
        named = self.pictures / Path(root.findtext("filename", "").strip().replace("\\", "/")).name
        image = image or (str(named) if named.is_file() else "")
        boxes = [_box(str(n), each) for n, each in enumerate(root.findall("object"), 1)]
        declared = declared_size(root.findtext("size/width"), root.findtext("size/height"))
        return AnnotatedImage(image, str(file), boxes, declared)

    def write_corrected(self, changes: Changes, out: Path) -> None:
        for file, copy in self.copied(changes, out):
            root, own = _parsed(file), changes[str(file)]
            for number, entry in enumerate(root.findall("object"), 1):
                if str(number) not in own:
                    continue
                if (label := own[str(number)]) is None:
                    root.remove(entry)
                else:
                    name = entry.find("name")
                    (ET.SubElement(entry, "name") if name is None else name).text = label
            declares = b"<?xml" in read_file(file)
            copy.write_bytes(ET.tostring(root, "utf-8", xml_declaration=declares) + b"\n")


def _parsed(file: Path) -> ET.Element:
    parser = ET.XMLParser(target=ET.TreeBuilder(insert_comments=True, insert_pis=True))
    try:
        root = ET.fromstring(read_file(file).lstrip(), parser)
    except (ET.ParseError, ValueError, LookupError) as error:
        raise TauProbeError(f"cannot read it as XML: {brief(error)}") from error
    require(root.tag == "annotation", "it is not a Pascal VOC annotation")
    return root


def _box(key: str, entry: ET.Element) -> GivenBox:
    label = entry.findtext("name")
    try:
        if entry.find("bndbox") is None:
            points = [each.text for each in entry.iterfind("polygon//*") if not len(each)]
            left, top, right, bottom = around(numbers(points))
        else:
            names = ("xmin", "ymin", "xmax", "ymax")
            left, top, right, bottom = numbers(entry.findtext(f"bndbox/{name}") for name in names)
    except ValueError:
        return GivenBox.unreadable(key, label, "its `bndbox` is not four numbers")
    if (left, top) == (right, bottom):  # A stray click, and not an object of one pixel.
        return GivenBox(key, label, (left, top, right, bottom))
    return GivenBox(key, label, (left - 1, top - 1, right, bottom))  # It counts pixels from 1.
