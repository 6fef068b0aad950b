"""Reading a labelling tool's export, whichever tool made it."""

import json
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import ParseError

from tau_probe.core.errors import TauProbeError, brief
from tau_probe.core.files import PathLike, expanded
from tau_probe.core.rows import Row
from tau_probe.core.spellings import SAVE_AS_UTF8
from tau_probe.data.folders import reason_to_pass_over, walk
from tau_probe.data.layouts import UNLABELLED_FOLDERS
from tau_probe.data.tables.items import recorded_hash, table_metadata
from tau_probe.data.tables.paths import locate
from tau_probe.data.tables.reader import TABLE_SUFFIXES, read_table
from tau_probe.data.tables.writer import holds_predictions
from .records import Annotation
from .tools import cvat, fiftyone, imagefolder, label_studio

MAX_EXPORT_BYTES = 1 << 30  # a bound on memory, as an export is parsed whole


def read_export(path: PathLike, root: PathLike | None = None) -> list[Annotation]:
    path = expanded(path)
    if not path.exists():
        raise TauProbeError(f"{path} does not exist.")
    if path.is_dir():
        names = (fiftyone.LABELS, cvat.ANNOTATIONS, cvat.SYNSETS, *imagefolder.TABLES)
        path = next((path / name for name in names if (path / name).is_file()), path)
    try:
        return list(_annotations(path, root))
    except UnicodeDecodeError as error:
        raise TauProbeError(f"{path} {SAVE_AS_UTF8}.") from error
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise TauProbeError(
            f"{path} is not a Label Studio, CVAT or FiftyOne export of image labels ({error!r})."
        ) from error
    except (ValueError, ParseError, zipfile.BadZipFile, RecursionError, OSError) as error:
        raise TauProbeError(f"Cannot read {path}: {brief(error)}.") from error


def _annotations(path: Path, root: PathLike | None) -> Iterator[Annotation]:
    suffix = path.suffix.lower()
    if path.is_dir():
        for item in walk(str(path), Counter()):
            parts = Path(item.path).relative_to(path).parts
            yield _in_class_folder(item.label, "/".join(parts[1:] or parts), item.path)
    elif suffix == ".txt" and path.with_name(cvat.SYNSETS).is_file():
        files = sorted(path.parent.glob("*.txt"))
        _check_size(path, sum(file.stat().st_size for file in files))
        yield from _imagenet_annotations({file.name: file.read_bytes() for file in files})
    elif suffix in TABLE_SUFFIXES:
        yield from _table_annotations(path, root)
    elif suffix == ".zip":
        yield from _zip_annotations(path)
    elif suffix == ".xml":
        _check_size(path, path.stat().st_size)
        with open(path, "rb") as file:
            yield from cvat.read(file)
    elif suffix == ".json":
        _check_size(path, path.stat().st_size)
        stored = json.loads(path.read_bytes())
        yield from label_studio.read(stored) if isinstance(stored, list) else fiftyone.read(stored)
    else:
        raise TauProbeError(f"{path}: an export is a table, .json, .xml, .zip or a folder.")


def _check_size(path: Path, size: int) -> None:
    if size > MAX_EXPORT_BYTES:
        raise TauProbeError(f"{path} is over the limit of {MAX_EXPORT_BYTES >> 30} GiB an export.")


def _in_class_folder(label: str | None, name: str, path: str = "") -> Annotation:
    labels = (label,) if label and label not in UNLABELLED_FOLDERS else ()
    return Annotation(name, labels, Row(path), in_class_folder=True)


def _imagenet_annotations(files: dict[str, bytes]) -> Iterator[Annotation]:
    texts = {name: content.decode("utf-8-sig") for name, content in files.items()}
    return cvat.read_imagenet(texts.pop(cvat.SYNSETS), texts.values())


def _zip_annotations(path: Path) -> Iterator[Annotation]:
    with zipfile.ZipFile(path) as archive:
        if cvat.ANNOTATIONS in archive.namelist():
            _check_size(path, archive.getinfo(cvat.ANNOTATIONS).file_size)
            with archive.open(cvat.ANNOTATIONS) as file:
                yield from cvat.read(file)
            return
        if cvat.SYNSETS in archive.namelist():
            texts = [file for file in archive.infolist() if file.filename.endswith(".txt")]
            _check_size(path, sum(file.file_size for file in texts))
            yield from _imagenet_annotations({file.filename: archive.read(file) for file in texts})
            return
        images = [name.split("/") for name in archive.namelist() if not reason_to_pass_over(name)]
    # Zipping a folder puts its own name above the classes.
    if len({parts[0] for parts in images}) == 1 and any(len(parts) > 2 for parts in images):
        top, inner = images[0][0], {parts[1] for parts in images}
        if len(inner) == 1 and top != path.stem:
            raise TauProbeError(
                f"{path} holds only {top}/{inner.pop()}/, and either could be the class. Unpack "
                "it, and give the folder that holds the class folder."
            )
        images = [parts[1:] for parts in images]
    for parts in images:
        yield _in_class_folder(parts[0] if parts[1:] else None, "/".join(parts[1:] or parts))


def _table_annotations(path: Path, root: PathLike | None) -> Iterator[Annotation]:
    headings: dict[str, str] = {}
    for line, row in read_table(path, ("path", "file_name", "image"), headings):
        if holds_predictions(row):
            raise TauProbeError(f"{path} is a table of scores: its labels are only predictions.")
        column = "path" if "path" in row else "file_name"
        name = row.get(column)
        if name is None:
            yield label_studio.flat_annotation(row)
            continue
        if "label" not in row:
            raise TauProbeError(f"{path}, line {line}: there is no `label` column.")
        labels = (row["label"],) if row["label"].strip() else ()
        located = locate(name, path.parent if root is None else root)
        recorded = Row(
            located,
            picked=row.get("picked", "").strip(),
            hash=recorded_hash(row.get("hash", "")),
            **table_metadata(row, headings, column),
        )
        yield Annotation(name, labels, recorded)
