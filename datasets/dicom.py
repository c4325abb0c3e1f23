"""A single-frame DICOM file as the 8-bit picture that a viewer would show."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from fedshift.datasets.containers import from_extra


def read_dicom(path: Path | str, most_pixels: int) -> np.ndarray:
    """Grey (height, width) or RGB (height, width, 3). Raises ValueError with the reason for what is not a picture."""
    pydicom = from_extra("pydicom", Path(path), "dicom")
    warnings.filterwarnings("ignore", module="pydicom")  # of tags that break the standard, as many do
    header = pydicom.dcmread(path, defer_size="1 MB")
    if not any(tag in header for tag in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise ValueError("it is a DICOM file without an image")
    if (frames := int(header.get("NumberOfFrames") or 1)) > 1:
        raise ValueError(f"it is a volume or a film of {frames} frames; save the frames that matter as single images")
    if header.Rows * header.Columns > most_pixels:
        raise OverflowError
    values = header.pixel_array
    if header.PhotometricInterpretation == "PALETTE COLOR":
        colours = pydicom.pixels.apply_color_lut(values, header)[..., :3]
        return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
    if values.ndim == 3:
        return (values >> max(header.BitsStored - 8, 0)).astype(np.uint8)
    brightness = _brightness(pydicom.pixels, values, header)
    if header.PhotometricInterpretation == "MONOCHROME1":
        brightness = 1 - brightness
    return (255 * brightness.clip(0, 1)).round().astype(np.uint8)


def _brightness(pixels: Any, values: np.ndarray, header: Any) -> np.ndarray:
    """From 0 to 1: the file's first window if it has one, and otherwise the image's own range."""
    rescaled = pixels.apply_modality_lut(values, header)
    has_window = header.get("WindowCenter") is not None and header.get("WindowWidth") not in (None, 0)
    if header.get("VOILUTSequence") or has_window:
        if header.get("VOILUTSequence"):
            rescaled = rescaled.round().astype(np.int64)
        # pydicom's output has a range that depends on the header. Values far outside the window show it.
        low, high = pixels.apply_voi_lut(np.array([-(2**40), 2**40]), header)
        rescaled = pixels.apply_voi_lut(rescaled, header)
    elif values.dtype == np.uint8 and header.BitsStored == 8:
        return values / 255
    else:
        low = rescaled.min()
        high = rescaled.max()
    return (rescaled.astype(np.float64) - float(low)) / (float(high) - float(low) or 1)
