"""Turning image files into 8-bit RGB squares."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedshift.common.activity import activity
from fedshift.common.errors import UserError
from fedshift.common.machine import cores

MOST_PIXELS = 100_000_000
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")  # Some of Pillow's others start outside programs.
_CHUNK, _RUN = 256, 8

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MOST_PIXELS is the limit here.


def decode(path: Path | str, side: int) -> np.ndarray:
    """One image as (side, side, 3): upright, with transparency laid on white, and stretched to a square."""
    with Image.open(path, formats=_FORMATS) as opened:
        if opened.width * opened.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I;16") or (image.mode == "I" and opened.format == "PPM"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))  # Pillow would clip these at 255.
    elif image.mode in ("I", "F"):
        raise ValueError("its pixels are 32-bit or signed, so their range is unknown; save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB").resize((side, side), Image.Resampling.BICUBIC))


def decode_each(paths: Sequence[Path | str], side: int) -> Iterator[np.ndarray | str]:
    """Decode in order, on every core. For a file that cannot be read, yield the reason."""

    def attempt(path: Path | str) -> np.ndarray | str:
        try:
            return decode(path, side)
        except Image.DecompressionBombError:
            return f"it is larger than the size limit of {MOST_PIXELS:,} pixels; cut it into tiles"
        except UnidentifiedImageError:
            return "it is not an image in a format that fedshift reads"
        except Exception as error:  # Pillow's decoders raise errors of many types.
            return getattr(error, "strerror", None) or str(error) or repr(error)

    with ThreadPoolExecutor(cores()) as pool:
        for start in range(0, len(paths), _CHUNK):
            runs = [paths[first : first + _RUN] for first in range(start, start + _CHUNK, _RUN)]
            for results in pool.map(lambda run: [attempt(path) for path in run], runs):
                activity.advance(len(results))
                yield from results


def decode_all(paths: Sequence[Path], side: int) -> Iterator[np.ndarray]:
    """Like `decode_each`, but unreadable files are all named in one error, at the end."""
    unreadable = {}
    for path, result in zip(paths, decode_each(paths, side), strict=True):
        if isinstance(result, str):
            unreadable[str(path)] = result
        elif not unreadable:
            yield result
    if unreadable:
        raise UserError(name_unreadable(unreadable))


def name_unreadable(reasons: Mapping[str, str]) -> str:
    return "\n".join(["These images cannot be read:", *(f"  {path}: {reason}" for path, reason in reasons.items())])
