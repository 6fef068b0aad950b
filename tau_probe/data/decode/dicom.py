"""DICOM, through pydicom."""

import io
from typing import IO, Any

import numpy as np

from tau_probe.core.errors import ImageError
from .extras import library
from .raster import Raster, Undecoded, Window

_FIRST_TAGS = (b"\x08\0\0\0", b"\x08\0\x05\0", b"\x08\0\x08\0", b"\x08\0\x16\0")  # with no preamble
# Enhanced multi-frame files keep their rescale and window inside these.
_GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")


def recognises(head: bytes) -> bool:
    return head[128:132] == b"DICM" or head.startswith(_FIRST_TAGS)


def has_more_pages(file: IO[bytes]) -> bool:
    return int(_read(file, stop_before_pixels=True).get("NumberOfFrames") or 1) > 1


def undecoded(data: bytes, side: int | None) -> Undecoded:
    dataset = _read(io.BytesIO(data))
    if "Rows" not in dataset:
        raise ImageError("a DICOM file with no image in it")
    return Undecoded(dataset.Columns, dataset.Rows, lambda: _raster(dataset))


def _read(file: IO[bytes], **options: bool) -> Any:
    pydicom = library("pydicom", "dicom", "DICOM")
    dataset = pydicom.dcmread(file, force=True, **options)
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    return dataset


def _raster(dataset: Any) -> Raster:
    from pydicom import pixels

    stored = pixels.pixel_array(dataset, index=0)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored, dataset)
        return Raster.of((colours >> 8 * (colours.itemsize - 1)).astype(np.uint8))
    if dataset.BitsAllocated == 1:
        return Raster.of(255 * stored)
    if stored.ndim == 3:
        return Raster.of(stored)
    padding = stored == dataset.get("PixelPaddingValue")
    if padding.any() and not padding.all():  # It lies far below the values that were measured.
        stored = np.where(padding, stored[~padding].min(), stored)
    rescale = _holder(dataset, "RescaleSlope")
    values, window = pixels.apply_modality_lut(stored, rescale), _window(dataset)
    if dataset.PhotometricInterpretation == "MONOCHROME1":  # Larger values are darker.
        ends = np.array([0, 2**dataset.BitsStored - 1])
        ends -= 2 ** (dataset.BitsStored - 1) * dataset.PixelRepresentation
        mirror = pixels.apply_modality_lut(ends, rescale).sum()
        values = (mirror - values).astype(values.dtype)
        if window is not None:
            window = (mirror - window[1], mirror - window[0])
    if values.dtype.kind == "f" and (values == values.round()).all():
        values = values.astype(np.int64)  # As floats, Hounsfield units would pass for 16-bit data.
    raster = Raster.of(values)
    raster.own_window = window
    return raster


def _window(dataset: Any) -> Window | None:
    """The first that the file declares, by the standard's linear function."""
    holder = _holder(dataset, "WindowCenter")
    declared = [holder.get("WindowCenter"), holder.get("WindowWidth")]
    if None in declared:
        return None
    centre, width = (float(np.ravel(value)[0]) for value in declared)
    return (centre - width / 2, centre + width / 2 - 1) if width > 1 else None


def _holder(dataset: Any, keyword: str) -> Any:
    """The data set that holds `keyword`: the file's own, or one in its functional groups."""
    nested = (
        inner
        for name in _GROUPS
        for group in dataset.get(name, [])[:1]
        for element in group
        if element.VR == "SQ"
        for inner in element.value
    )
    return next((each for each in (dataset, *nested) if keyword in each), dataset)
