"""What every reader returns: images with their labels and splits, by domain. No image is opened here."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fedshift.common.errors import UserError

EXTENSIONS = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_LITTER = (".", "__MACOSX", "__pycache__", "$RECYCLE.BIN", "System Volume Information", "@eaDir")


class Item(NamedTuple):
    path: str  # not a Path, which takes several times the memory
    label: str | None
    test: bool


# A domain is listed only when it is asked for: that may mean unpacking gigabytes.
Listing = dict[str, Callable[[], list[Item]]]


def entries(folder: Path | str) -> tuple[list[str], list[str]]:
    """The sorted paths of subfolders and of files, without the litter that operating systems and editors leave."""
    try:
        with os.scandir(folder) as found:
            visible = sorted((entry.path, entry.is_dir()) for entry in found if not entry.name.startswith(_LITTER))
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}") from error
    return [path for path, is_folder in visible if is_folder], [path for path, is_folder in visible if not is_folder]


def is_image(path: str) -> bool:
    return path.lower().endswith(EXTENSIONS)


def files_below(folder: Path | str, above: frozenset[str] = frozenset()) -> list[str]:
    """Every file at any depth, in a fixed order."""
    if (real := os.path.realpath(folder)) in above:  # a link back to a folder above it
        return []
    folders, files = entries(folder)
    return files + [path for child in folders for path in files_below(child, above | {real})]


def in_folder_order(items: list[Item]) -> list[Item]:
    """The order in which the same images would be read from folders, so that splits and shards are the same."""
    return sorted(items, key=lambda item: (not item.test, item.label or "", item.path))
