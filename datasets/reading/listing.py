"""The listing that a run stores: every image that it read, with its label, group and split, and what it was used for.

With it, a run resumes without reading the layout again. docs/guides/runs.md describes the file.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel

from fedshift.common.config.reading import Reading
from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.protocol.roster import Account
from fedshift.common.results.trained_images import Hashes
from fedshift.common.storage.formats import LISTING
from fedshift.common.text import counted, some
from fedshift.datasets.catalogue.digit_files import extract_digit_files
from fedshift.datasets.images.frames import file_and_frame
from fedshift.datasets.partition.clients import Holdings
from fedshift.datasets.partition.corpus import Corpus
from fedshift.datasets.reading.archives import unpacked
from fedshift.datasets.reading.dataset import Dataset
from fedshift.datasets.reading.file_index import PassedOver, Unpacking
from fedshift.datasets.reading.items import Item, Split
from fedshift.datasets.tables.parquet import extract_parquet

_UNPACKERS: dict[str, Callable[[list[Path], Reading], Path]] = {
    "archive": lambda files, reading: unpacked(files[0]),
    "parquet": extract_parquet,
    "digits": lambda files, reading: extract_digit_files(files),
}
_CHANGES = {
    "pixels": "with other pixels",
    "label": "with another label",
    "group": "in another group",
    "split": "in another split",
    "client": "at another client",
}

Place = tuple[int, str]  # the number of a folder, and a path from there


class Row(NamedTuple):
    """The line of one image."""

    domain: str
    folder: int
    path: str
    label: str | None
    group: str | None
    split: Split  # that the data itself gives it
    used_to: list[str]  # train, adapt, score or calibrate
    pixels: str | None  # a hash; None if the run left the image out
    client: str | None = None  # that the data itself gives it


class _Header(BaseModel):
    """Folder 0 holds the data. Each of the `unpacked` makes one more, in the cache."""

    images: int  # the lines that follow
    fingerprint: str  # of the images and labels that training sees
    settings: dict[str, Any]  # by which the files were read
    unpacked: list[tuple[str, list[Place]]]  # the kind of the files, and their places
    lists: list[tuple[Place, str]]  # the manifest or the split lists, each with its hash
    form: str
    notes: list[str]
    account: Account


@dataclass(frozen=True)
class StoredListing:
    header: _Header
    rows: list[Row]

    @classmethod
    def of(cls, read: Dataset, kept: Dataset, corpus: Corpus, clients: dict[str, Holdings], settings: Settings) -> Self:
        """Of the images that were `read`, those that were `kept` are the corpus's rows."""
        folders = _Folders(read.data, list(read.unpacked))
        rows = list(_rows(read, kept, corpus, _uses(clients, settings.target), folders))
        header = _Header(
            images=len(rows),
            fingerprint=corpus.fingerprint(),
            settings=_file_settings(settings),
            unpacked=[(each.kind, list(map(folders.place_of, each.files))) for each in read.unpacked.values()],
            lists=[(folders.place_of(file), _hash_of(file)) for file in read.lists],
            form=read.form,
            notes=read.notes,
            account=corpus.account,
        )
        return cls(header, rows)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        if not path.exists():
            return None
        try:
            first, *lines = map(json.loads, path.read_bytes().splitlines())
            header = _Header.model_validate(LISTING.migrated(first, path))
            return cls(header, [Row(**line) for line, _ in zip(lines, range(header.images), strict=True)])
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is damaged. Restore it, or delete it to have the data read anew.") from error

    def as_bytes(self) -> bytes:
        lines = [LISTING.stamped(self.header.model_dump()), *map(Row._asdict, self.rows)]
        return "".join(f"{json.dumps(line)}\n" for line in lines).encode()

    def reopen(self, data: Path, reading: Reading) -> Dataset | None:
        """The listed images. None if any has gone, or if a list or a setting by which they were read has changed."""
        if not self.header.settings.items() <= _file_settings(reading).items():
            return None
        folders = _Folders(data, [])
        unpackings = {}
        for kind, places in self.header.unpacked:
            files = [Path(folders.path_at(place)) for place in places]
            if not all(map(Path.is_file, files)):
                return None
            folder = _UNPACKERS[kind](files, reading)
            folders.add(folder)
            unpackings[folder] = Unpacking(kind, files)
        lists = {Path(folders.path_at(place)): digest for place, digest in self.header.lists}
        if not all(file.is_file() and _hash_of(file) == digest for file, digest in lists.items()):
            return None
        domains: dict[str, list[Item]] = {}
        for row in self.rows:
            path = folders.path_at((row.folder, row.path))
            if row.pixels and not os.path.isfile(file_and_frame(path)[0]):  # noqa: PTH113
                return None
            domains.setdefault(row.domain, []).append(Item(path, row.label, row.split, row.group, row.client))
        return Dataset(data, self.header.form, domains, PassedOver(), [], self.header.notes, unpackings, list(lists))

    def trained(self) -> Hashes:
        """The images whose labels the model learns from."""
        hashes = defaultdict(list)
        for row in self.rows:
            if row.pixels and {"train", "calibrate"} & set(row.used_to):
                hashes[row.domain].append(int(row.pixels, 16))
        return hashes

    def differences(self, now: "StoredListing") -> list[str]:
        """A line for each way in which the images in use differ from the listed ones."""
        before = self._in_use()
        after = now._in_use()
        found = {
            "gone": [path for _, path in sorted(before.keys() - after.keys())],
            "new": [path for _, path in sorted(after.keys() - before.keys())],
        }
        shared = sorted(before.keys() & after.keys())
        for column, change in _CHANGES.items():
            found[change] = [key[1] for key in shared if getattr(before[key], column) != getattr(after[key], column)]
        return [f"{counted(len(paths), 'image')} {change}: {some(paths)}" for change, paths in found.items() if paths]

    def _in_use(self) -> dict[tuple[str, str], Row]:
        return {(row.domain, row.path): row for row in self.rows if row.pixels}


class _Folders:
    """Paths are stored relative to the data, so that it may move. A file that is the data may also be renamed."""

    def __init__(self, data: Path, unpacked: list[Path]) -> None:
        self._data = str(data)
        self._folders = [str(data if data.is_dir() else data.parent), *map(str, unpacked)]

    def add(self, folder: Path) -> None:
        self._folders.append(str(folder))

    def place_of(self, file: Path | str) -> Place:
        if (path := str(file)) == self._data:
            return 0, ""
        for number, folder in reversed(list(enumerate(self._folders))):
            if path.startswith(f"{folder}/"):
                return number, path.removeprefix(f"{folder}/")
        return 0, os.path.relpath(path, self._folders[0])

    def path_at(self, place: Place) -> str:
        number, path = place
        return os.path.normpath(f"{self._folders[number]}/{path}") if path else self._data


def _uses(clients: dict[str, Holdings], target: str | None) -> dict[tuple[str, int], set[str]]:
    """What each row of each domain serves, at any client and in any task. The target adapts without labels."""
    uses = defaultdict(set)
    for name, client in clients.items():
        training = "adapt" if name == target else "train"
        scored = [*client.scored, client.unseen]
        for use, tasks in {training: client.train, "score": scored, "calibrate": [client.calibration]}.items():
            for domain, rows in (part for task in tasks for part in task.items()):
                for row in rows.tolist():
                    uses[domain, row].add(use)
    return uses


def _rows(
    read: Dataset, kept: Dataset, corpus: Corpus, uses: dict[tuple[str, int], set[str]], folders: _Folders
) -> Iterator[Row]:
    for domain, items in read.domains.items():
        digests = corpus.domains[domain].pixels.digests.tolist()
        row_of = {item.path: row for row, item in enumerate(kept.domains[domain])}
        for item in items:
            row = row_of.get(item.path)
            folder, path = folders.place_of(item.path)
            used_to = [] if row is None else sorted(uses.get((domain, row), ()))
            pixels = None if row is None else f"{digests[row]:016x}"
            yield Row(domain, folder, path, item.label, item.group, item.split, used_to, pixels, item.client)


def _file_settings(reading: Reading) -> dict[str, Any]:
    return reading.model_dump(mode="json", by_alias=True, include=set(Reading.model_fields))


def _hash_of(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:32]
