"""Label Studio: tasks with predictions and a labelling config out; JSON, JSON-MIN or CSV back."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote
from xml.etree import ElementTree as ET

from tau_probe.core.errors import TauProbeError
from tau_probe.labels.records import Annotation, ToolBatch

_LOCAL = "/data/local-files/?d="
_MODEL_VERSION = "tau-probe"  # Label Studio hides the predictions of any other version.
_CONTROLS = ("label", "choice")
_UPLOAD = re.compile(r"(?:^|/)(?:data/upload(?:/\d+)?|upload/\d+)/([^/]+)$")
_UPLOAD_PREFIX = re.compile("^[0-9a-f]{8}-")
# Seven random letters and digits, added when a name is taken. A word or a number is the file's own.
_UPLOAD_SUFFIX = re.compile(r"_(?![a-z]{7}|\d{7})[A-Za-z0-9]{7}(?=\.|$)")
_BOOKKEEPING = {
    "id",
    "image",
    "reason",
    "annotator",
    "annotation_id",
    "created_at",
    "updated_at",
    "lead_time",
}


def write(folder: Path, batch: ToolBatch) -> None:
    tasks = []
    for copy in batch.copies:
        pick = copy.pick
        url = _LOCAL + quote(f"{batch.folder_name}/images/{copy.name}")
        task: dict[str, Any] = {"data": {"image": url, "reason": pick.reason}}
        if pick.predicted is not None:
            value = {"choices": [pick.predicted]}
            result = {"from_name": "label", "to_name": "image", "type": "choices", "value": value}
            task["predictions"] = [
                {"model_version": _MODEL_VERSION, "score": pick.confidence, "result": [result]}
            ]
        tasks.append(task)
    (folder / "tasks.json").write_text(json.dumps(tasks, indent=1))
    view = ET.Element("View")
    ET.SubElement(view, "Image", name="image", value="$image")
    choices = ET.SubElement(view, "Choices", name="label", toName="image", choice="single")
    for name in batch.classes:
        ET.SubElement(choices, "Choice", value=name)
    ET.indent(view)
    ET.ElementTree(view).write(folder / "config.xml", encoding="unicode")


def read(tasks: list[Any]) -> Iterator[Annotation]:
    for task in tasks:
        if "data" not in task:
            yield flat_annotation(task)
            continue
        labels = [
            choice
            for annotation in task.get("annotations", [])
            if not annotation.get("was_cancelled")
            for result in annotation["result"]
            for choice in result["value"].get("choices", [])
        ]
        yield Annotation(_name(task["data"]), tuple(labels))


def flat_annotation(row: Mapping[str, Any]) -> Annotation:
    """A row of JSON-MIN or CSV, whose label column is named after the control."""
    control = next((name for name in _CONTROLS if name in row), None)
    if control is None and row.get("annotation_id") and row.keys() - _BOOKKEEPING:
        raise TauProbeError(
            "The export has no `label` or `choice` column. Export it as full JSON instead."
        )
    value = row.get(control or "")
    if isinstance(value, str) and value.startswith('{"choices"'):
        value = json.loads(value)
    labels = [value] if value else []
    if isinstance(value, dict):
        labels = value["choices"]
    return Annotation(_name(row), tuple(map(str, labels)))


def _name(data: Mapping[str, Any]) -> str:
    return unquote(str(data["image"]).removeprefix(_LOCAL))


def as_uploaded(name: str) -> str:
    """A file's name as Django stores it: spaces become underscores, and punctuation goes."""
    return re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))


def names_before_upload(path: str) -> list[str]:
    """An upload's name with and without what Label Studio may have added; none if it is not one."""
    found = _UPLOAD.search(path)
    if found is None:
        return []
    names = [found[1], _UPLOAD_PREFIX.sub("", found[1])]
    return names + [_UPLOAD_SUFFIX.sub("", name) for name in names]
