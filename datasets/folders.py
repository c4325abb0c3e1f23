"""Listing the images in `<domain>/[train|test/]<class>/<image>` folders."""

import re
from functools import partial
from pathlib import Path

from fedshift.common.errors import UserError
from fedshift.datasets.items import Item, Listing, entries, files_below, is_image

_SPLITS = {"train", "test"}


def image_files(folder: Path) -> list[Path]:
    """Every image at any depth below a folder, in a fixed order."""
    return [Path(path) for path in files_below(folder) if is_image(path)]


def list_folders(root: Path) -> Listing:
    """The train and test folders may stand below the domains or above them."""
    found: dict[str, list[tuple[Path, bool | None]]] = {}
    for part, test in _parts(root):
        for domain in _children(part)[0]:
            found.setdefault(domain.name, []).append((domain, None if part == root else test))
    return {name: partial(_domain, places) for name, places in found.items()}


def domain_items(folder: Path) -> list[Item]:
    """The images of one domain's folder."""
    if (folder / "train_images").is_dir():
        return [item for split in ("test", "train") for item in _numbered(folder / f"{split}_images", split == "test")]
    return [item for part, test in _parts(folder) for item in _items(part, test)]


def unwrap(root: Path) -> Path:
    """Step into a lone top folder, as archives have, unless that folder is itself a domain."""
    folders = [folder for folder in _children(root)[0] if not _holds_only_lists(folder)]
    if len(folders) == 1:
        inner = [child for part, _ in _parts(folders[0]) for child in _children(part)[0]]
        if any(_children(child)[0] for child in inner):
            return unwrap(folders[0])
    return root


def _holds_only_lists(folder: Path) -> bool:
    folders, files = entries(folder)
    return not folders and bool(files) and all(file.endswith(".txt") for file in files)


def _domain(places: list[tuple[Path, bool | None]]) -> list[Item]:
    return [
        item for folder, test in places for item in (domain_items(folder) if test is None else _items(folder, test))
    ]


def _children(folder: Path) -> tuple[list[Path], list[str]]:
    """Subfolders and images."""
    folders, files = entries(folder)
    return [Path(path) for path in folders], [path for path in files if is_image(path)]


def _parts(folder: Path) -> list[tuple[Path, bool]]:
    """A folder's train and test subfolders, or else the folder itself; each with whether it is for testing."""
    folders, images = _children(folder)
    if not any(child.name.lower() in _SPLITS for child in folders) or _is_class_named_like_a_split(folders):
        return [(folder, False)]
    if stray := [path.name for path in (*folders, *map(Path, images)) if path.name.lower() not in _SPLITS]:
        raise UserError(f"{folder} holds '{stray[0]}' beside its train and test folders. Move it into one, or away.")
    return [(child, child.name.lower() == "test") for child in folders]


def _is_class_named_like_a_split(folders: list[Path]) -> bool:
    """Trains are a class of some datasets: there, `train` holds images and stands among other classes."""
    names = {folder.name.lower() for folder in folders}
    splits = [folder for folder in folders if folder.name.lower() in _SPLITS]
    return len(splits) == 1 and len(names) > 1 and bool(_children(splits[0])[1])


def _items(folder: Path, test: bool) -> list[Item]:
    classes, loose = _children(folder)
    if [child.name for child in classes] == ["images"] and not loose and not _children(classes[0])[1]:
        return _items(classes[0], test)  # as in the Office datasets
    labelled = [Item(path, child.name, test) for child in classes for path in files_below(child) if is_image(path)]
    if labelled and loose:
        raise UserError(f"{loose[0]} lies beside class folders, so its class is unknown. Move it into one, or away.")
    return labelled or [Item(path, None, test) for path in loose]


def _numbered(folder: Path, test: bool) -> list[Item]:
    """Dassl's copy of the digits: `<number>_<label>.jpg`."""
    items = []
    for path in _children(folder)[1] if folder.is_dir() else []:
        if not (named := re.fullmatch(r"\d+_(\d+)", Path(path).stem)):
            raise UserError(f"{path} has no label: the images in {folder.name} are named <number>_<label>.")
        items.append(Item(path, named[1], test))
    return items
