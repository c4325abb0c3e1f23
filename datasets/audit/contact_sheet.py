"""A picture of a dataset: a row per class and a block per domain, with images spread evenly over each."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fedshift.common.errors import UserError

SIDE = 64
_BACKGROUND = 232
_MOST_CLASSES, _SAMPLES = 60, 4


def draw_sheet(images: Mapping[str, np.ndarray], rows: Mapping[tuple[str, str], Sequence[int]], path: Path) -> bytes:
    """`rows` has the places in a domain's `images` by domain and class. The ending of `path` chooses the format."""
    labels = sorted({label for _, label in rows})
    labels = labels[:: math.ceil(len(labels) / _MOST_CLASSES) or 1]
    font = _font()
    step = SIDE + 2
    top = 26
    left = 16 + round(max((font.getlength(label) for label in labels), default=0))
    block = _SAMPLES * step + 12
    sheet = Image.new("RGB", (left + block * len(images), top + step * len(labels) + 4), (_BACKGROUND,) * 3)
    pen = ImageDraw.Draw(sheet)
    for place, label in enumerate(labels):
        pen.text((6, top + place * step + SIDE // 2), label, "black", font, "lm")
    for column, name in enumerate(images):
        pen.text((left + column * block, top // 2), name, "black", font, "lm")
        for place, label in enumerate(labels):
            found = rows.get((name, label), [])
            for number, row in enumerate(found[:: max(len(found) // _SAMPLES, 1)][:_SAMPLES]):
                corner = left + column * block + number * step, top + place * step
                sheet.paste(Image.fromarray(images[name][row]), corner)
    content = io.BytesIO()
    try:
        sheet.save(content, Image.registered_extensions()[path.suffix.lower()])
    except (KeyError, OSError, ValueError) as error:
        raise UserError(f"Cannot write the contact sheet {path} in that format. Name it FILE.png.") from error
    return content.getvalue()


def is_sheet(path: Path) -> bool:
    """Going by its size, and by its empty top left corner."""
    try:
        with Image.open(path, formats=["PNG", "JPEG", "WEBP", "BMP", "TIFF"]) as image:
            if (image.height - 30) % (SIDE + 2):
                return False
            corner = np.asarray(image.convert("RGB").crop((0, 0, 8, 16)), dtype=int)
    except (OSError, Image.DecompressionBombError):
        return False
    return bool(np.abs(corner - _BACKGROUND).max() <= 2)


def _font() -> ImageFont.FreeTypeFont:
    """Matplotlib's font covers many more scripts than Pillow's own."""
    from matplotlib import get_data_path

    return ImageFont.truetype(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 14)
