"""Folder layouts that would otherwise give wrong labels in silence."""

from tau_probe.core.errors import TauProbeError

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing", "eval"}


def check_class_folders(folder: str, classes: set[str], loose: str | None) -> None:
    """`classes` are the sub-folders that hold images; `loose` is an image outside them."""
    splits = sorted(name for name in classes if name.lower() in _SPLITS)
    # One such name among others may be a real class, as `train` is beside `bus` and `car`.
    if len(splits) > 1:
        raise TauProbeError(
            f"{folder} looks like a data set root: {' and '.join(splits)} would be taken for "
            f"classes. Pass one of them, such as {folder.rstrip('/')}/{splits[0]}. If they are "
            "classes, list the images in a table."
        )
    if classes and loose:
        raise TauProbeError(
            f"{folder} has loose images beside its class folders, such as {loose}. Move them "
            "into a class, or list the images in a table, where a label may be empty."
        )
