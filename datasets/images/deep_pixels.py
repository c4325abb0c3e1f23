"""Bringing 16-bit pixels down to 8 bits. Which rule does so is part of a model, as its `pixel-rule`."""

import numpy as np
from PIL import Image

_DEPTHS = (8, 10, 12, 14, 16)
_PERCENT_CLIPPED = 1  # at each end
_PHOTOMETRIC_TAG, _WHITE_IS_ZERO = 262, 0  # of TIFF


def to_8_bits(values: np.ndarray, rule: int) -> np.ndarray:
    if rule == 1:
        return (values >> 8).astype(np.uint8)
    if rule == 2:
        depth = next(depth for depth in _DEPTHS if int(values.max()) < 2**depth)
        return (values >> (depth - 8)).astype(np.uint8)
    return _stretched(values)


def _stretched(values: np.ndarray) -> np.ndarray:
    """From the first percentile to the last, so that neither a marker nor a dead pixel moves the others."""
    low = float(np.percentile(values, _PERCENT_CLIPPED, method="higher"))
    high = float(np.percentile(values, 100 - _PERCENT_CLIPPED, method="lower"))
    if low == high:  # All that there is to see lies in those few pixels.
        low, high = float(values.min()), float(values.max())
    if low == high:  # A blank image keeps its shade.
        low, high = 0, 2**16 - 1
    brightness = (values.astype(np.float32) - low) / (high - low)
    return (255 * brightness.clip(0, 1)).round().astype(np.uint8)


def is_a_negative(image: Image.Image) -> bool:
    """Whether 0 is white. Pillow turns such a TIFF round only if it has 8 bits."""
    return getattr(image, "tag_v2", {}).get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO
