"""DICOM, through pydicom."""

import io
from functools import partial
from typing import IO, Any

import numpy as np

from tau_probe.core.errors import ImageError
from .extras import library
from .raster import Pages, Raster, Undecoded, scaled

_FIRST_TAGS = (b"\x08\0\0\0", b"\x08\0\x05\0", b"\x08\0\x08\0", b"\x08\0\x16\0")  # with no preamble
# What pydicom's functions for grey levels read.
_GREY_KEYWORDS = (
    *("PhotometricInterpretation", "BitsStored", "PixelRepresentation", "PixelPaddingValue"),
    *("RescaleSlope", "RescaleIntercept", "ModalityLUTSequence"),
    *("WindowCenter", "WindowWidth", "VOILUTFunction", "VOILUTSequence"),
)


def recognises(head: bytes) -> bool:
    return head[128:132] == b"DICM" or head.startswith(_FIRST_TAGS)


def count_pages(file: IO[bytes]) -> int:
    return _count(_read(file, stop_before_pixels=True))


def pages(data: bytes) -> Pages:
    dataset = _read(io.BytesIO(data))
    if "Rows" not in dataset:
        raise ImageError("a DICOM file with no image in it")

    def page(frame: int) -> Undecoded:
        return Undecoded(dataset.Columns, dataset.Rows, partial(_raster, dataset, frame))

    return Pages(_count(dataset), page)


def _count(dataset: Any) -> int:
    return max(int(dataset.get("NumberOfFrames") or 1), 1)


def _read(file: IO[bytes], **options: bool) -> Any:
    pydicom = library("pydicom", "dicom", "DICOM")
    dataset = pydicom.dcmread(file, force=True, **options)
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    return dataset


def _raster(dataset: Any, frame: int) -> Raster:
    from pydicom import pixels

    stored = pixels.pixel_array(dataset, index=frame)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored, dataset)
        return Raster.of((colours >> 8 * (colours.itemsize - 1)).astype(np.uint8))
    if dataset.BitsAllocated == 1:
        return Raster.of(255 * stored)
    if stored.ndim == 3:
        return Raster.of(stored)
    return _grey(stored, _settings(dataset, frame))


def _grey(stored: np.ndarray, settings: Any) -> Raster:
    from pydicom import pixels

    is_inverted = settings.PhotometricInterpretation == "MONOCHROME1"  # Larger values are darker.
    padding = stored == settings.get("PixelPaddingValue")
    if padding.any() and not padding.all():  # It is background, so it is made dark.
        darkest = _stored_range(settings)[1] if is_inverted else stored[~padding].min()
        stored = np.where(padding, darkest, stored).astype(stored.dtype)
    measured = pixels.apply_modality_lut(stored, settings)
    if measured.dtype.kind == "f" and (measured == measured.round()).all():
        measured = measured.astype(np.int64)  # Float Hounsfield units would pass for 16-bit data.
    values = measured
    if is_inverted:
        mirror = pixels.apply_modality_lut(_stored_range(settings), settings).sum()
        values = (mirror - measured).astype(measured.dtype)
    raster = Raster.of(values)
    if ends := _shown_range(settings):
        window = ends[::-1] if is_inverted else ends
        # A lookup table is indexed by whole numbers.
        inputs = measured.round().astype(np.int64) if settings.get("VOILUTSequence") else measured
        raster.own_view = lambda: scaled(pixels.apply_voi_lut(inputs, settings), window)
    return raster


def _stored_range(settings: Any) -> np.ndarray:
    lowest = -(2 ** (settings.BitsStored - 1)) if settings.PixelRepresentation else 0
    return np.array([lowest, lowest + 2**settings.BitsStored - 1])


def _shown_range(settings: Any) -> tuple[float, float] | None:
    """The ends of what `apply_voi_lut` gives. None if the file does not say how to show it."""
    from pydicom import pixels

    tables = settings.get("VOILUTSequence")
    if tables and tables[0].get("LUTData") is not None:
        return 0, 2 ** tables[0].LUTDescriptor[2] - 1
    if None in (settings.get("WindowCenter"), settings.get("WindowWidth")):
        return None
    try:
        low, high = pixels.apply_windowing(np.array([-np.inf, np.inf]), settings)
    except ValueError:  # Some writers put a width of 0 for none.
        return None
    return float(low), float(high)


def _settings(dataset: Any, frame: int) -> Any:
    """One frame's settings as a flat data set. An enhanced file nests them in functional groups."""
    import pydicom

    groups = [
        *dataset.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1],
        *dataset.get("SharedFunctionalGroupsSequence", [])[:1],
    ]
    nested = [inner for group in groups for each in group if each.VR == "SQ" for inner in each]
    settings = pydicom.Dataset()
    settings.file_meta = dataset.file_meta
    for keyword in _GREY_KEYWORDS:
        if holders := [each for each in (dataset, *nested) if keyword in each]:
            settings.add(holders[0][keyword])
    return settings
