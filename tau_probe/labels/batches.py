"""Writing a batch as a table, or as a folder that a labelling tool imports."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from PIL import Image

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.arguments import argument
from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import ImageError, TauProbeError
from tau_probe.core.files import PathLike, check_writable, expanded, replacing
from tau_probe.core.rows import metadata_table
from tau_probe.data.decode.images import Content, decode, may_be_deep
from tau_probe.data.decode.pillow import open_image
from tau_probe.data.fetch import content_hash, read_content, with_members
from tau_probe.data.folders import has_image_suffix
from tau_probe.data.items import Item
from tau_probe.data.pictures import as_shown
from tau_probe.data.tables.writer import check_table_output, write_table
from .records import Copy, Selected, ToolBatch
from .tools import cvat, fiftyone, imagefolder, label_studio

_COPIES_AT_ONCE = 256  # a bound on memory, as their bytes are held
_VIEWABLE = ("JPEG", "MPO", "PNG", "WEBP", "BMP", "GIF")


@dataclass(frozen=True)
class _ToolFormat:
    images: str  # the sub-folder for the copies
    describe: Callable[[Path, ToolBatch], None] | None = None


_TOOL_FORMATS = {
    "folder": _ToolFormat("."),
    "label-studio": _ToolFormat("images", label_studio.write),
    "cvat": _ToolFormat("images", cvat.write),
    "fiftyone": _ToolFormat("data", fiftyone.write),
    "imagefolder": _ToolFormat(".", imagefolder.write),
}
FORMATS = ("csv", *_TOOL_FORMATS)


def check_format(format: str) -> None:
    if format not in FORMATS:
        raise TauProbeError(f"Unknown format {format!r}. Choose from {', '.join(FORMATS)}.")


def check_batch_output(out: PathLike, format: str) -> None:
    check_format(format)
    if format == "csv":
        check_table_output(out)
        return
    check_writable(out, folder=True)
    if expanded(out).exists() and any(expanded(out).iterdir()):
        raise TauProbeError(
            f"{out} is not empty and may hold labels. Choose another {argument('out')}."
        )


def write_batch(
    picks: list[Selected],
    classes: list[str],
    out: PathLike,
    format: str,
    *,
    suggest: bool,
    root: PathLike | None,
    preprocessing: Preprocessing | None = None,
) -> None:
    check_batch_output(out, format)
    if format == "csv":
        _write_picks(picks, out, root)
        return
    tool = _TOOL_FORMATS[format]
    with replacing(out) as scratch:
        images = scratch / tool.images
        images.mkdir(parents=True)
        copies = [
            copy
            for start in range(0, len(picks), _COPIES_AT_ONCE)
            for copy in _copy(picks[start : start + _COPIES_AT_ONCE], images, preprocessing)
        ]
        if tool.describe is not None:
            name = expanded(out).absolute().name
            tool.describe(scratch, ToolBatch(name, copies, [*classes, JUNK], suggest))


def write_answered_batch(picks: list[Selected], labels: list[str | None], out: PathLike) -> None:
    """A batch as a table, with the labels that are known already."""
    answered = [replace(pick, label=label) for pick, label in zip(picks, labels, strict=True)]
    _write_picks(answered, out, None)


def _write_picks(picks: list[Selected], out: PathLike, root: PathLike | None) -> None:
    columns: dict[str, type] = {"path": str, "label": str, "rank": int}
    columns |= dict.fromkeys(("predicted", "reason", "picked", "hash"), str)
    headings, cells = metadata_table(picks, taken=[*columns, "index"])
    columns |= dict.fromkeys(headings, str)
    # Bare features have no path, so only their place in the pool says which row is meant.
    if not all(pick.path for pick in picks):
        columns["index"] = int
    records = (asdict(pick) | own for pick, own in zip(picks, cells, strict=True))
    write_table(out, columns, records, root)


def _copy(picks: list[Selected], folder: Path, preprocessing: Preprocessing | None) -> list[Copy]:
    copies = []
    for pick, item in zip(picks, with_members(Item(pick.path) for pick in picks), strict=True):
        try:
            content = read_content(item)
            shown, kind, size = _viewable(as_shown(content), preprocessing)
        except ImageError as error:
            raise TauProbeError(f"Cannot copy {pick.path or 'an image'}: {error}.") from error
        is_named = shown is content and has_image_suffix(pick.path)
        suffix = Path(pick.path).suffix if is_named else f".{kind}"
        copy = replace(pick, hash=pick.hash or content_hash(content))
        copies.append(Copy(copy, copy.copy_stem() + suffix.lower(), size))
        (folder / copies[-1].name).write_bytes(shown)
    return copies


def _viewable(
    content: Content, preprocessing: Preprocessing | None
) -> tuple[bytes, str, tuple[int, int]]:
    """The file itself if a browser shows it as the backbone saw it, and a PNG if not."""
    if isinstance(content, bytes):
        with suppress(ImageError):
            image = open_image(content)
            looks_different = may_be_deep(content) or (preprocessing and preprocessing.bands)
            if image.format in _VIEWABLE and not looks_different:
                return content, image.format, image.size
    decoder = preprocessing.decode if preprocessing else decode
    image, buffer = decoder(content, Image.Image.copy), io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue(), "PNG", image.size
