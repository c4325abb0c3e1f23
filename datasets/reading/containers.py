"""Files that hold many images each: their contents are written to the cache as image files, once."""

import importlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from fedshift.common.errors import UserError
from fedshift.common.storage.cache import cached_folder
from fedshift.common.storage.files import files_key
from fedshift.datasets.reading.file_index import FileIndex, Unpacking
from fedshift.datasets.reading.items import Item, Split

_PER_FOLDER = 10_000


class Record(NamedTuple):
    content: bytes  # an encoded image
    domain: str
    label: str | None
    split: Split


def extract(files: Sequence[Path], read: Callable[[Path], Iterator[Record]], part: str = "") -> Path:
    """The folder of their images, or of one `part` of them. No name in these files becomes a path."""

    def fill(folder: Path) -> None:
        with (folder / "index.jsonl").open("w", encoding="utf-8") as index:
            for number, record in enumerate(record for file in files for record in _checked(read, file)):
                name = f"{number // _PER_FOLDER:04d}/{number:08d}"
                if not number % _PER_FOLDER:
                    (folder / name).parent.mkdir()
                (folder / name).write_bytes(record.content)
                index.write(json.dumps([name, *record[1:]]) + "\n")

    return cached_folder(
        "extracted-2", files_key(map(str, files)) + part, fill, [str(file.absolute()) for file in files]
    )


def extracted_images(file_index: FileIndex, folder: Path, source: Unpacking) -> list[tuple[str, Item]]:
    """Each with its domain, in the files' order."""
    file_index.used.update(map(str, source.files))
    file_index.unpacked[folder] = source
    with (folder / "index.jsonl").open(encoding="utf-8") as index:
        return [
            (domain, Item(f"{folder}/{name}", label, split)) for name, domain, label, split in map(json.loads, index)
        ]


def _checked(read: Callable[[Path], Iterator[Record]], file: Path) -> Iterator[Record]:
    try:
        yield from read(file)
    except UserError:
        raise
    except Exception as error:  # Each format's library has errors of its own.
        raise UserError(f"Cannot read {file}: {type(error).__name__}: {error}") from error


def from_extra(module: str, file: Path, extra: str = "data") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"Reading {file} needs {error.name}: pip install 'fedshift[{extra}]'") from error
