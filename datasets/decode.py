"""Turning image files into 8-bit RGB squares."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedshift.common.config.presets import cores
from fedshift.common.errors import UserError

_CHUNK = 256


def decode(path: Path, side: int) -> np.ndarray:
    """One image as (side, side, 3): upright, with transparency laid on white, and stretched to a square."""
    with Image.open(path) as opened:
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I;16"):  # Pillow's own conversion would clip these at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its pixels are 32-bit, so their range is unknown; save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB").resize((side, side), Image.Resampling.BICUBIC))


def decode_all(paths: Sequence[Path], side: int) -> Iterator[np.ndarray]:
    """Decode in order, on every core. Unreadable files are all named in one error, at the end."""

    def attempt(path: Path) -> np.ndarray | str:
        try:
            return decode(path, side)
        except Exception as error:  # Pillow's decoders raise errors of many types.
            return f"  {path}: {error}"

    unreadable = []
    with ThreadPoolExecutor(cores()) as pool:
        for start in range(0, len(paths), _CHUNK):
            for result in pool.map(attempt, paths[start : start + _CHUNK]):
                if isinstance(result, str):
                    unreadable.append(result)
                elif not unreadable:
                    yield result
    if unreadable:
        raise UserError("\n".join(["These images cannot be read:", *unreadable]))
