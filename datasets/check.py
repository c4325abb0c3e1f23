"""What `fedshift data check` finds out about a dataset."""

import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from fedshift.common.errors import UserError
from fedshift.common.names import agree
from fedshift.datasets.cache import cached_pixels
from fedshift.datasets.items import Item, files_below
from fedshift.datasets.sources import list_domains

FORMAT_VERSION = 1
_SIDE = 64
_UNREAD = (".avif", ".dcm", ".heic", ".heif", ".jfif", ".jp2", ".jxl", ".ndpi", ".nii", ".nii.gz", ".svg", ".svs")
_NO_LABEL = "(no label)"
_SHEET_CLASSES, _SHEET_SAMPLES = 60, 4


class Check:
    def __init__(self, data: Path) -> None:
        self.data, self.listed = data, list_domains(data)
        self.agreement = agree({name: {i.label for i in items if i.label} for name, items in self.listed.items()})
        self.pixels, self.unreadable = {}, dict[str, str]()
        for name, items in self.listed.items():
            self.pixels[name], bad = cached_pixels([item.path for item in items], _SIDE)
            self.listed[name] = [item for item in items if item.path not in bad]
            self.unreadable |= bad

    def _class(self, item: Item) -> str | None:
        return item.label and self.agreement.spellings[item.label]

    def report(self) -> dict[str, Any]:
        domains = {}
        for name, items in self.listed.items():
            counts = Counter(map(self._class, items))
            test, unlabelled = sum(item.test for item in items), counts.pop(None, 0)
            domains[name] = {
                "images": len(items),
                "train": len(items) - test,
                "test": test,
                "unlabelled": unlabelled,
                "classes": {label: counts[label] for label in self.agreement.classes if label in counts},
                "missing_classes": [label for label in self.agreement.classes if counts and label not in counts],
            }
        files = files_below(self.data) if self.data.is_dir() else []
        return {
            "format_version": FORMAT_VERSION,
            "classes": list(self.agreement.classes),
            "domains": dict(sorted(domains.items())),
            "unreadable": [{"path": path, "reason": reason} for path, reason in self.unreadable.items()],
            "passed_over": [path for path in files if path.lower().endswith(_UNREAD)],
            "duplicates": self._duplicates(),
            "notes": self.agreement.notes,
        }

    def _duplicates(self) -> list[dict[str, Any]]:
        groups: dict[int, list[tuple[str, Item]]] = defaultdict(list)
        for name, items in self.listed.items():
            for digest, item in zip(self.pixels[name].digests.tolist(), items, strict=True):
                groups[digest].append((name, item))
        return [
            {
                "paths": [item.path for _, item in group],
                "across_splits": len({item.test for _, item in group}) > 1,
                "across_domains": len({name for name, _ in group}) > 1,
                "across_classes": len({self._class(item) for _, item in group} - {None}) > 1,
            }
            for group in groups.values()
            if len(group) > 1
        ]

    def draw(self, path: Path) -> None:
        """A contact sheet: a row per class and a block per domain, with images spread evenly over each."""
        rows: dict[tuple[str, str], list[int]] = defaultdict(list)
        for name, items in self.listed.items():
            for row, item in enumerate(items):
                rows[name, self._class(item) or _NO_LABEL].append(row)
        labels = sorted({label for _, label in rows})
        labels = labels[:: math.ceil(len(labels) / _SHEET_CLASSES) or 1]
        font, step, top = _font(), _SIDE + 2, 26
        left, block = (
            16 + round(max((font.getlength(label) for label in labels), default=0)),
            _SHEET_SAMPLES * step + 12,
        )
        sheet = Image.new("RGB", (left + block * len(self.listed), top + step * len(labels) + 4), "#e8e8e8")
        pen = ImageDraw.Draw(sheet)
        for place, label in enumerate(labels):
            pen.text((6, top + place * step + _SIDE // 2), label, "black", font, "lm")
        for column, name in enumerate(self.listed):
            pen.text((left + column * block, top // 2), name, "black", font, "lm")
            for place, label in enumerate(labels):
                found = rows[name, label]
                for number, row in enumerate(found[:: max(len(found) // _SHEET_SAMPLES, 1)][:_SHEET_SAMPLES]):
                    corner = left + column * block + number * step, top + place * step
                    sheet.paste(Image.fromarray(self.pixels[name].images[row]), corner)
        try:
            sheet.save(path)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot write the contact sheet {path}: {error}") from error


def _font() -> ImageFont.FreeTypeFont:
    """Matplotlib's font covers many more scripts than Pillow's own."""
    from matplotlib import get_data_path

    return ImageFont.truetype(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 14)
