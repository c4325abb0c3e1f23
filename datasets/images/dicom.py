"""One frame of a DICOM file as the 8-bit picture that a viewer would show.

Grey values pass the three steps of the standard's display pipeline (PS3.4, N.2.1): the modality's rescale or table,
the window or table of the values of interest (VOI), and the presentation's polarity.
"""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from fedshift.datasets.reading.containers import from_extra

_FAR_OUTSIDE = np.array([-(2.0**40), 2.0**40])  # any window
# Where an enhanced file keeps what other files have in their header.
_FUNCTIONAL_GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
_DISPLAY_SEQUENCES = ("PixelValueTransformationSequence", "FrameVOILUTSequence")


def read_dicom(path: Path | str, most_pixels: int, frame: int | None = None) -> np.ndarray:
    """Grey (height, width) or RGB (height, width, 3). Raises ValueError with the reason for what is not a picture."""
    pydicom = from_extra("pydicom", Path(path), "dicom")
    warnings.filterwarnings("ignore", module="pydicom")  # of tags that break the standard, as many do
    header = pydicom.dcmread(path, defer_size="1 MB", force=True)  # It may have no preamble.
    if not any(tag in header for tag in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise ValueError("it is a DICOM file without an image")
    if (frames := int(header.get("NumberOfFrames") or 1)) > 1 and frame is None:
        raise ValueError(f"it is a volume or a film of {frames} frames, where one image is wanted")
    index = (frame or 1) - 1
    if header.Rows * header.Columns > most_pixels:
        raise OverflowError
    values = _stored_values(header, index)
    if header.PhotometricInterpretation == "PALETTE COLOR":
        colours = pydicom.pixels.apply_color_lut(values, header)[..., :3]
        return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
    if values.ndim == 3:
        return (values >> max(header.BitsStored - 8, 0)).astype(np.uint8)
    _adopt_functional_groups(header, index)
    return (255 * _brightness(values, header).clip(0, 1)).round().astype(np.uint8)


def _stored_values(header: Any, index: int) -> np.ndarray:
    from pydicom import uid

    from fedshift.datasets.images.dicom_codecs import require_decoder

    if "TransferSyntaxUID" not in header.file_meta:
        is_implicit, is_little_endian = header.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
    require_decoder(header.file_meta.TransferSyntaxUID)
    header.pixel_array_options(index=index)
    return header.pixel_array


def _brightness(values: np.ndarray, header: Any) -> np.ndarray:
    """From 0 for black to 1 for white. Padding is black."""
    is_padding = _is_padding(values, header)
    of_interest = _voi_step(_modality_step(values, header), header, is_padding)
    return np.where(is_padding, 0, _presentation_step(of_interest, header))


def _adopt_functional_groups(header: Any, index: int) -> None:
    """What is said of this frame overrides what is said of all frames."""
    shared, per_frame = (list(header.get(name) or ()) for name in _FUNCTIONAL_GROUPS)
    groups = shared[:1] + per_frame[index : index + 1]
    for item in (group[name][0] for group in groups for name in _DISPLAY_SEQUENCES if group.get(name)):
        header.update(item)


def _is_padding(values: np.ndarray, header: Any) -> np.ndarray:
    """Pixels that only fill the picture up to a rectangle, such as those outside a CT's circle."""
    if header.get("PixelPaddingValue") is None:
        return np.zeros(values.shape, dtype=bool)
    stated = [header.PixelPaddingValue, header.get("PixelPaddingRangeLimit")]
    # Scanners also write a negative value as unsigned. The cast restores its sign.
    ends = np.array([value for value in stated if value is not None]).astype(values.dtype)
    return (values >= ends.min()) & (values <= ends.max())


def _modality_step(values: np.ndarray, header: Any) -> np.ndarray:
    if header.get("ModalityLUTSequence"):
        return _looked_up(values, header.ModalityLUTSequence[0], header)[0]
    slope, intercept = header.get("RescaleSlope"), header.get("RescaleIntercept")
    return values * float(1 if slope is None else slope) + float(intercept or 0)


def _voi_step(values: np.ndarray, header: Any, is_padding: np.ndarray) -> np.ndarray:
    """From 0 to 1: by the file's table or its first window, and otherwise by the image's own range."""
    from pydicom.pixels import apply_windowing

    if header.get("VOILUTSequence"):
        entries, most = _looked_up(values, header.VOILUTSequence[0], header)
        return entries / most
    if header.get("WindowCenter") is not None and header.get("WindowWidth") not in (None, 0):
        low, high = apply_windowing(_FAR_OUTSIDE, header)  # The range of pydicom's output depends on the header.
        values = apply_windowing(values, header)
    elif header.BitsAllocated == header.get("BitsStored") == 8 and not header.PixelRepresentation:
        low, high = np.sort(_modality_step(np.arange(256), header))[[0, -1]]
    else:
        shown = values if is_padding.all() else values[~is_padding]
        low, high = shown.min(), shown.max()
    return (values.astype(np.float64) - float(low)) / (float(high) - float(low) or 1)


def _presentation_step(brightness: np.ndarray, header: Any) -> np.ndarray:
    """A table for this step belongs to a presentation state. In an image, viewers ignore it."""
    implied = "INVERSE" if header.PhotometricInterpretation == "MONOCHROME1" else "IDENTITY"
    return 1 - brightness if (header.get("PresentationLUTShape") or implied) == "INVERSE" else brightness


def _looked_up(values: np.ndarray, table: Any, header: Any) -> tuple[np.ndarray, int]:
    """A lookup table's entry for each value, and the most that an entry can be. Values beyond it take its ends."""
    _, first, bits = table.LUTDescriptor
    entries = table.LUTData
    if isinstance(entries, bytes):
        order = "<" if header.file_meta.TransferSyntaxUID.is_little_endian else ">"
        entries = np.frombuffer(entries, f"{order}u{min(2, len(entries) // _length_of(table))}")
    entries = np.atleast_1d(entries).astype(np.int64)
    if first >= 2**15 and values.min() < 0:  # A negative first value was written as unsigned.
        first -= 2**16
    places = (np.rint(values).astype(np.int64) - first).clip(0, len(entries) - 1)
    return entries[places], 2 ** max(bits, int(entries.max()).bit_length()) - 1


def _length_of(table: Any) -> int:
    return table.LUTDescriptor[0] or 2**16
