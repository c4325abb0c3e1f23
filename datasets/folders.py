"""Listing the images in `<domain>/[train|test/]<class>/<image>` folders. No image is opened here."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedshift.common.errors import UserError, suggest
from fedshift.datasets.archives import unpacked

EXTENSIONS = frozenset({".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})
_SPLITS = {"train", "test"}


@dataclass(frozen=True)
class Item:
    path: Path
    label: str | None
    test: bool


def image_files(folder: Path) -> list[Path]:
    """Every image at any depth below a folder, in a fixed order."""

    def walk(current: Path, above: frozenset[Path]) -> list[Path]:
        if (real := current.resolve()) in above:  # a link back to a folder above it
            return []
        folders, images = _children(current)
        return images + [image for child in folders for image in walk(child, above | {real})]

    return walk(folder, frozenset())


def list_domains(data: Path, wanted: Sequence[str] = (), optional: Sequence[str] = ()) -> dict[str, list[Item]]:
    """The images of the `wanted` domains in that order, or of all domains in alphabetical order.

    The `optional` domains come first, where they exist.
    """
    if not data.exists():
        raise UserError(f"The data path {data} does not exist.")
    found = _domain_folders(_unwrap(data if data.is_dir() else unpacked(data)))
    if not found:
        raise UserError(f"{data} has no domain folders. The layout is <domain>/<class>/<image>.")
    by_folded_name = {name.casefold(): name for name in found}
    domains = {}
    folded = {name.casefold() for name in optional}
    for name in [*optional, *(name for name in wanted or sorted(found) if name.casefold() not in folded)]:
        actual = name if name in found else by_folded_name.get(name.casefold())
        if actual is None and name in optional:
            continue
        if actual is None:
            raise UserError(f"{data} has no domain '{name}'. {suggest(name, found)}")
        domains[name] = [item for folder, test in found[actual] for item in _items(folder, test)]
        if not domains[name] and name in optional:
            del domains[name]
        elif not domains[name]:
            raise UserError(f"The domain '{name}' has no images. These are read: {' '.join(sorted(EXTENSIONS))}")
    return domains


def _children(folder: Path) -> tuple[list[Path], list[Path]]:
    """Subfolders and images, without the hidden litter that operating systems and editors leave."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}") from error
    visible = [(folder / e.name, e.is_dir()) for e in entries if not e.name.startswith((".", "__MACOSX"))]
    folders = [path for path, is_folder in visible if is_folder]
    return folders, [path for path, is_folder in visible if not is_folder and path.suffix.lower() in EXTENSIONS]


def _parts(folder: Path) -> list[tuple[Path, bool]]:
    """A folder's train and test subfolders, or else the folder itself; each with whether it is for testing."""
    folders, images = _children(folder)
    if not any(child.name.lower() in _SPLITS for child in folders) or _is_class_named_like_a_split(folders):
        return [(folder, False)]
    if stray := [path.name for path in folders + images if path.name.lower() not in _SPLITS]:
        raise UserError(f"{folder} holds '{stray[0]}' beside its train and test folders. Move it into one, or away.")
    return [(child, child.name.lower() == "test") for child in folders]


def _is_class_named_like_a_split(folders: list[Path]) -> bool:
    """Trains are a class of some datasets: there, `train` holds images and stands among other classes."""
    names = {folder.name.lower() for folder in folders}
    splits = [folder for folder in folders if folder.name.lower() in _SPLITS]
    return len(splits) == 1 and len(names) > 1 and bool(_children(splits[0])[1])


def _unwrap(root: Path) -> Path:
    """Step into a lone top folder, as archives have, unless that folder is itself a domain."""
    folders = _children(root)[0]
    if len(folders) == 1:
        inner = [child for part, _ in _parts(folders[0]) for child in _children(part)[0]]
        if any(_children(child)[0] for child in inner):
            return _unwrap(folders[0])
    return root


def _domain_folders(root: Path) -> dict[str, list[tuple[Path, bool]]]:
    """The train and test folders may stand below the domains or above them."""
    found: dict[str, list[tuple[Path, bool]]] = {}
    for part, test in _parts(root):
        for domain in _children(part)[0]:
            found.setdefault(domain.name, []).extend(_parts(domain) if part == root else [(domain, test)])
    return found


def _items(folder: Path, test: bool) -> list[Item]:
    classes, loose = _children(folder)
    labelled = [Item(path, child.name, test) for child in classes for path in image_files(child)]
    if labelled and loose:
        raise UserError(f"{loose[0]} lies beside class folders, so its class is unknown. Move it into one, or away.")
    return labelled or [Item(path, None, test) for path in loose]
