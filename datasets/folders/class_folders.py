"""Listing the images in `<domain>/[<split>/]<class>/<image>` folders, where the names show which level is which."""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from fedshift.common.errors import UserError
from fedshift.common.text import shown
from fedshift.datasets.reading.file_index import FileIndex
from fedshift.datasets.reading.items import Item, Listing, Split, split_named

_OTHERWISE = "If the levels of folders mean something else, name them, as in --set layout=domain/class."


def image_files(folder: Path) -> list[Path]:
    """Every image at any depth below a folder, in a fixed order."""
    return [Path(path) for path in FileIndex().images_below(folder)]


class Folders:
    def __init__(self, file_index: FileIndex) -> None:
        self.file_index = file_index

    def places(self, root: Path) -> dict[str, list[tuple[Path, Split | None]]]:
        """Each domain's folders. The splits may stand below the domains, or above them and then be given here."""
        found: dict[str, list[tuple[Path, Split | None]]] = {}
        for part, split in self.parts(root):
            for domain in self.file_index.folders(part):
                found.setdefault(domain.name, []).append((domain, None if part == root else split))
        return found

    def listing(self, root: Path) -> Listing:
        return {name: partial(self._domain, places) for name, places in self.places(root).items()}

    def class_folders(self, root: Path) -> dict[str, list[Path]]:
        """What `listing` would take for each domain's classes. A domain that it would refuse has none."""
        found: dict[str, list[Path]] = {}
        for name, places in self.places(root).items():
            found[name] = []
            with suppress(UserError):
                parts = [
                    part for folder, _ in places if not self._is_numbered(folder) for part, _ in self.parts(folder)
                ]
                classes = [child for part in parts for child in self.file_index.folders(self._inside_images(part))]
                found[name] = [child for child in classes if any(e.images for e in self.file_index.below(child))]
        return found

    def domain_items(self, folder: Path) -> list[Item]:
        """The images of one domain's folder."""
        if self._is_numbered(folder):
            return self._numbered(folder, "test") + self._numbered(folder, "train")
        return [item for part, split in self.parts(folder) for item in self._items(part, split)]

    def unwrap(self, root: Path) -> Path:
        """Step into a lone top folder, as archives have, unless that folder is itself a domain."""
        folders = [folder for folder in self.file_index.folders(root) if not self._holds_only_lists(folder)]
        if len(folders) == 1 and not split_named(folders[0].name):
            inner = [child for part, _ in self.parts(folders[0]) for child in self.file_index.folders(part)]
            if any(self.file_index.folders(child) for child in inner):
                return self.unwrap(folders[0])
        return root

    def parts(self, folder: Path) -> list[tuple[Path, Split]]:
        """A folder's subfolders for the splits, or else the folder itself."""
        children = self.file_index.folders(folder)
        splits = {child: split for child in children if (split := split_named(child.name))}
        others = [child.name for child in children if child not in splits]
        if not splits or (others and self._are_mere_names(list(splits))):
            return [(folder, "train")]
        if stray := others + [Path(path).name for path in self.file_index.entries(folder).images]:
            raise UserError(
                f"{shown(folder)} holds '{shown(stray[0])}' beside its train and test folders. "
                f"Move it into one, or pass it over with --set ignore=NAME. {_OTHERWISE}"
            )
        return list(splits.items())

    def _are_mere_names(self, folders: list[Path]) -> bool:
        """Among other folders, `train` may be a class and `validation` a site. Two such names are splits."""
        plain = [folder for folder in folders if folder.name.lower() in ("train", "test")]
        hold_images = all(self.file_index.entries(folder).images for folder in folders)
        return (hold_images and len(plain) < 2) or (len(folders) == 1 and not plain)

    def _holds_only_lists(self, folder: Path) -> bool:
        found = self.file_index.entries(folder)
        only_files = found.others and not (found.folders or found.images)
        return bool(only_files) and all(file.endswith(".txt") for file in found.others)

    def _domain(self, places: list[tuple[Path, Split | None]]) -> list[Item]:
        items = []
        for folder, split in places:
            items += self.domain_items(folder) if split is None else self._items(folder, split)
        return items

    def _inside_images(self, folder: Path) -> Path:
        """The Office datasets keep their classes in a folder `images`."""
        found = self.file_index.entries(folder)
        inner = folder / "images"
        if found.folders == [str(inner)] and not found.images and not self.file_index.entries(inner).images:
            return self._inside_images(inner)
        return folder

    def _items(self, folder: Path, split: Split) -> list[Item]:
        folder = self._inside_images(folder)
        classes = self.file_index.folders(folder)
        loose = self.file_index.entries(folder).images
        by_class = {child.name: self.file_index.images_of_class(child) for child in classes}
        labelled = [Item(path, label, split) for label, paths in by_class.items() for path in paths]
        if labelled and loose:
            raise UserError(
                f"{shown(loose[0])} lies beside class folders, so its class is unknown. "
                f"Move it into one, or pass it over with --set ignore=NAME. {_OTHERWISE}"
            )
        return labelled or [Item(path, None, split) for path in loose]

    def _is_numbered(self, folder: Path) -> bool:
        """Dassl's copy of the digits has `train_images/<number>_<label>.jpg`."""
        inner = folder / "train_images"
        return inner.is_dir() and not self.file_index.folders(inner)

    def _numbered(self, domain: Path, split: Split) -> list[Item]:
        folder = domain / f"{split}_images"
        items = []
        if not folder.is_dir():
            return []
        for path in self.file_index.entries(folder).images:
            if not (named := re.fullmatch(r"\d+_(\d+)", Path(path).stem)):
                raise UserError(f"{shown(path)} has no label: the images in {folder.name} are named <number>_<label>.")
            items.append(Item(path, named[1], split))
        return items
