"""Turning image files into 8-bit RGB squares."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageFile, ImageOps, ImageSequence, UnidentifiedImageError

from fedshift.common.config.reading import Reading
from fedshift.common.errors import UserError
from fedshift.common.machine import cores
from fedshift.common.protocol.activity import activity
from fedshift.common.text import counted, listed
from fedshift.datasets.images.deep_pixels import is_a_negative, to_8_bits
from fedshift.datasets.images.dicom import read_dicom
from fedshift.datasets.images.frames import file_and_frame
from fedshift.datasets.reading.file_types import is_dicom, is_volume

MOST_PIXELS = 100_000_000
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")  # Some of Pillow's others start outside programs.
_CHUNK, _RUN = 256, 8
_TINY_SIDE, _TINY_BYTES = 64, 4096
_DEFAULT = Reading()
# Pillow keeps only the high byte of 16-bit colour. Told of the other byte order, it keeps the low one.
_OTHER_ORDER = {f"{mode};16{a}": f"{mode};16{b}" for mode in ("RGB", "RGBA") for a, b in ("BL", "LB", "NB")}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MOST_PIXELS is the limit here.


def decode(path: Path | str, side: int, reading: Reading = _DEFAULT) -> np.ndarray:
    return as_square(read_image(path, reading), side, reading)


def read_image(path: Path | str, reading: Reading) -> Image.Image:
    path, frame = file_and_frame(str(path))
    with open(path, "rb") as file:  # noqa: PTH123
        if is_dicom(file):
            return Image.fromarray(read_dicom(path, MOST_PIXELS, frame))
        return read_picture(file, reading.pixel_rule)


def as_square(image: Image.Image, side: int, reading: Reading) -> np.ndarray:
    """As (side, side, 3), with transparency laid on white."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(_fitted(image.convert("RGB"), side, reading.fit))


def read_picture(file: BinaryIO, rule: int) -> Image.Image:
    with Image.open(file, formats=_FORMATS) as opened:
        if opened.width * opened.height > MOST_PIXELS:
            raise OverflowError
        if rule > 1 and opened.format == "TIFF":
            _refuse_a_stack(opened)
        has_deep_colour = rule > 1 and _raw_mode(opened) in _OTHER_ORDER
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I;16") or (image.mode == "I" and opened.format == "PPM"):
        grey = to_8_bits(np.asarray(image), rule)
        return Image.fromarray(255 - grey if rule > 2 and is_a_negative(opened) else grey)
    if image.mode in ("I", "F"):
        raise ValueError("its pixels are 32-bit or signed, so their range is unknown; save it with 8 or 16 bits")
    if has_deep_colour:
        values = 256 * np.asarray(image).astype(np.uint16) + _low_bytes(file)
        return Image.fromarray(np.dstack([to_8_bits(values[..., :3], rule), (values[..., 3:] >> 8).astype(np.uint8)]))
    return image


def _raw_mode(opened: ImageFile.ImageFile) -> object:
    arguments = opened.tile[0][3] if opened.tile else None
    return arguments[0] if isinstance(arguments, tuple) else arguments


def _low_bytes(file: BinaryIO) -> np.ndarray:
    with Image.open(file, formats=_FORMATS) as opened:
        other = _OTHER_ORDER[str(_raw_mode(opened))]
        tiles: list[Any] = opened.tile
        opened.tile = [
            tile._replace(args=other if opened.format == "PNG" else (other, *tile.args[1:])) for tile in tiles
        ]
        return np.asarray(ImageOps.exif_transpose(opened))


def _refuse_a_stack(opened: Image.Image) -> None:
    """Smaller further pages are thumbnails, or the levels of a pyramid."""
    sizes = [page.size for page in islice(ImageSequence.Iterator(opened), 2)]
    opened.seek(0)
    if len(sizes) == 2 and sizes[0] == sizes[1]:
        raise ValueError("it is a volume: a stack of pages; save the pages that matter as single images")


def _fitted(image: Image.Image, side: int, fit: str) -> Image.Image:
    if fit == "stretch":
        return image.resize((side, side), Image.Resampling.BICUBIC)
    if fit == "crop":
        return ImageOps.fit(image, (side, side), Image.Resampling.BICUBIC)
    width, height = (max(1, round(side * length / max(image.size))) for length in image.size)
    square = Image.new("RGB", (side, side))
    square.paste(image.resize((width, height), Image.Resampling.BICUBIC), ((side - width) // 2, (side - height) // 2))
    return square


def decode_each(paths: Sequence[Path | str], side: int, reading: Reading = _DEFAULT) -> Iterator[np.ndarray | str]:
    """Decode in order. For a file that cannot be read, yield the reason."""

    def attempt(path: Path | str) -> np.ndarray | str:
        try:
            return decode(path, side, reading)
        except (Image.DecompressionBombError, OverflowError):
            return f"it is larger than the size limit of {MOST_PIXELS:,} pixels; cut it into tiles"
        except UnidentifiedImageError:
            if is_volume(str(path)):
                return "it is a volume; save the slices that matter as single images"
            return "it is not an image in a format that fedshift reads"
        except UserError:  # A package is missing, so every such file would fail.
            raise
        except Exception as error:  # The decoders raise errors of many types.
            return " ".join((getattr(error, "strerror", None) or str(error) or repr(error)).split())

    with ThreadPoolExecutor(_threads_for(paths, side)) as pool:
        for start in range(0, len(paths), _CHUNK):
            runs = [paths[first : first + _RUN] for first in range(start, start + _CHUNK, _RUN)]
            for results in pool.map(lambda run: [attempt(path) for path in run], runs):
                activity.advance(len(results))
                yield from results


def _threads_for(paths: Sequence[Path | str], side: int) -> int:
    """A tiny image, such as a digit, is mostly Python's work. Further threads then only wait for each other."""
    sizes = [os.path.getsize(path) for path in paths[:_RUN] if os.path.isfile(path)]  # noqa: PTH113, PTH202
    return 1 if side <= _TINY_SIDE and max(sizes, default=0) < _TINY_BYTES else cores()


def name_unreadable(reasons: Mapping[str, str]) -> str:
    lines = (f"{path}: {reason}" for path, reason in reasons.items())
    return listed(f"{counted(len(reasons), 'image')} cannot be read:", lines)
