"""One look at a user's files: each folder is listed once, and afterwards every file is accounted for."""

import os
from collections.abc import Container, Iterator, Set
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from fedshift.common.config.reading import Reading
from fedshift.common.errors import UserError
from fedshift.common.text import counted, shown
from fedshift.datasets.reading import file_types
from fedshift.datasets.reading.archives import unpacked
from fedshift.datasets.reading.items import Item

_MANY = 2000  # A folder with more entries than this holds images, and is not searched for other files.


class Entries(NamedTuple):
    """The sorted paths in one folder."""

    folders: list[str]
    images: list[str]
    others: list[str]
    unseen: list[tuple[str, str]]  # hidden and ignored files and folders, each with that reason


class Unpacking(NamedTuple):
    """Files of many images, which are unpacked into one folder of the cache."""

    kind: str
    files: list[Path]


class PassedOver(dict[str, list[str]]):
    """The files that are not used, by the reason."""

    def __missing__(self, reason: str) -> list[str]:
        return self.setdefault(reason, [])

    def count(self, *reasons: str) -> int:
        """The files that have one of these reasons, or all."""
        return sum(len(paths) for reason, paths in self.items() if not reasons or reason in reasons)

    def describe(self) -> str:
        parts = [f"{reason}: {len(paths):,}, such as {shown(paths[0])}" for reason, paths in self.items() if paths]
        return f"Passed over {counted(self.count(), 'file')} ({'; '.join(parts)})." if parts else ""


class FileIndex:
    def __init__(self, reading: Reading | None = None) -> None:
        self.reading = reading or Reading()
        self.roots: list[Path] = []  # all below these is to be accounted for
        self.used: set[str] = set()  # files that are read, and are no images themselves
        self.lists: list[Path] = []  # the manifest or the split lists that are followed
        self.unpacked: dict[Path, Unpacking] = {}  # by that folder
        self.passed_over = PassedOver()
        self.lost_classes: list[Path] = []  # folders of which nothing can be read
        self.class_folders: set[str] = set()
        self.rows: dict[str, list[Item]] = {}  # of a manifest, by domain
        self.columns: list[str] = []  # of the tables that give the labels
        self.group_spellings: dict[str, str] = {}  # how the tables write each group
        self.notes: list[str] = []
        self.form = ""  # how the files were taken, in a few words
        self._has_seen_dicom = False
        self._entries: dict[str, Entries] = {}

    @property
    def has_extracted_images(self) -> bool:
        """Those from Parquet and the like have neither names nor headers."""
        return any(unpacking.kind != "archive" for unpacking in self.unpacked.values())

    @property
    def may_have_dicom(self) -> bool:
        """A list may name files in folders that have not been looked at."""
        return (self._has_seen_dicom or bool(self.lists)) and not self.has_extracted_images

    def entries(self, folder: Path | str) -> Entries:
        if (key := str(folder)) not in self._entries:
            self._entries[key] = self._list(key)
        return self._entries[key]

    def folders(self, folder: Path) -> list[Path]:
        return [Path(path) for path in self.entries(folder).folders]

    def below(self, folder: Path | str, above: frozenset[str] = frozenset()) -> Iterator[Entries]:
        """The entries of a folder and of all below it, in a fixed order."""
        if (real := os.path.realpath(folder)) in above:  # a link back to a folder above it
            return
        found = self.entries(folder)
        yield found
        for child in found.folders:
            yield from self.below(child, above | {real})

    def images_below(self, folder: Path | str) -> list[str]:
        return [path for found in self.below(folder) for path in found.images]

    def images_of_class(self, folder: Path) -> list[str]:
        """It also notes a class whose files are all in formats that are not read."""
        self.class_folders.add(str(folder))
        images = self.images_below(folder)
        others = (path for found in self.below(folder) for path in found.others)
        if not images and folder not in self.lost_classes and any(map(self._may_be_a_sample, others)):
            self.lost_classes.append(folder)
        return images

    def files_near(self, folder: Path, depth: int = 3) -> list[Path]:
        """Files that are not images, in the top levels: tables, lists, archives and files of many images."""
        found = self.entries(folder)
        near = [Path(file) for file in found.others]
        if depth and len(found.folders) <= 20 and len(found.images) + len(found.others) < _MANY:
            near += [file for child in self.folders(folder) for file in self.files_near(child, depth - 1)]
        return near

    def is_ignored(self, name: str) -> bool:
        return any(fnmatch(name, pattern) for pattern in self.reading.ignore)

    def unpack(self, archive: Path) -> Path:
        folder = unpacked(archive)
        self.used.add(str(archive))
        self.unpacked[folder] = Unpacking("archive", [archive])
        if folder not in self.roots:
            self.roots.append(folder)
        return folder

    def account(self, images: Container[str], why_unused: str, other_domains: Set[str] = frozenset()) -> None:
        """Pass over every file below the roots that is not among the `images` in use."""

        def pass_over(path: str, reason: str) -> None:
            if path in images or path in self.used:
                return
            is_of_another_domain = not other_domains.isdisjoint(path.split("/"))
            self.passed_over[file_types.OTHER_DOMAIN if is_of_another_domain else reason].append(path)

        self.passed_over[file_types.OTHER_DOMAIN] += [
            item.path for name in other_domains for item in self.rows.get(name, [])
        ]
        for found in (found for root in self.roots for found in self.below(root)):
            for path in found.images:
                pass_over(path, why_unused)
            for path in found.others:
                pass_over(path, file_types.why_no_image(path))
            for path, reason in found.unseen:
                inner = [f"{place}/{name}" for place, _, names in os.walk(path) for name in names]
                self.passed_over[reason] += inner if Path(path).is_dir() else [path]

    def _may_be_a_sample(self, path: str) -> bool:
        return path not in self.used and file_types.why_no_image(path) != file_types.NO_IMAGE

    def _list(self, folder: str) -> Entries:
        try:
            with os.scandir(folder) as scanned:
                named = sorted((entry.path, entry.name, entry.is_dir()) for entry in scanned)
        except OSError as error:
            raise UserError(f"Cannot list {shown(folder)}: {error.strerror}") from error
        found = Entries([], [], [], [])
        for path, name, is_folder in named:
            if file_types.is_litter(name):
                found.unseen.append((path, file_types.HIDDEN))
            elif self.reading.ignore and self.is_ignored(name):
                found.unseen.append((path, file_types.IGNORED))
            elif is_folder:
                found.folders.append(path)
            elif name.lower().endswith(file_types.PICTURES):
                found.images.append(path)
            elif name.lower().endswith(file_types.DICOM) or self._is_unnamed_dicom(path):
                found.images.append(path)
                self._has_seen_dicom = True
            else:
                found.others.append(path)
        return found

    def _is_unnamed_dicom(self, path: str) -> bool:
        if file_types.why_no_image(path) != file_types.OTHER_FORMAT or not Path(path).is_file():
            return False
        with suppress(OSError), Path(path).open("rb") as file:
            return file_types.is_dicom(file)
        return False
