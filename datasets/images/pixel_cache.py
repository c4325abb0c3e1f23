"""Decoded pixels on disk. Every worker maps the same file, so memory holds them at most once.

A run that needs each image's pixels only once keeps just their hashes.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedshift.common.config.reading import Reading
from fedshift.common.errors import UserError
from fedshift.common.storage.cache import DIGESTS, Entry, cached_folder
from fedshift.common.storage.files import files_key
from fedshift.common.text import shown
from fedshift.datasets.images.decode import decode_each
from fedshift.datasets.images.frames import file_and_frame

_KIND = "pixels-4"
_DEFAULT = Reading()
_BUFFER = 2**22  # bytes; a write for each small image would keep interrupting the decoding threads


class Pixels:
    def __init__(self, folder: Path, side: int) -> None:
        self.digests: np.ndarray = np.load(folder / DIGESTS, allow_pickle=False)  # a hash of each image's pixels
        self.folder = folder
        self.side = side
        self.images = self._mapped()
        self._checked = np.zeros(len(self.digests), dtype=bool)

    def _mapped(self) -> np.ndarray:
        file = self.folder / "images.u8"
        shape = self.side, self.side, 3
        if not file.stat().st_size:
            return np.empty((0, *shape), np.uint8)
        return np.memmap(file, np.uint8, "r", shape=(len(self.digests), *shape))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.digests.tobytes()).hexdigest()[:32]

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Each image is held to its hash when it is first used, which finds what a failing disk does unannounced."""
        images = self.images[rows]
        for place in np.flatnonzero(~self._checked[rows]):
            if int.from_bytes(_digest(images[place])) != int(self.digests[rows[place]]):
                Entry(self.folder).discard()
                raise UserError(f"The cache entry {self.folder} is damaged. Run again or resume, and it is rebuilt.")
        self._checked[rows] = True
        return images


class PixelsInFiles(Pixels):
    """Only the hashes are in the cache, so an image is decoded whenever it is taken."""

    def __init__(self, folder: Path, side: int, paths: list[str], reading: Reading) -> None:
        super().__init__(folder, side)
        self._paths = paths
        self._reading = reading

    def take(self, rows: np.ndarray) -> np.ndarray:
        paths = [self._paths[row] for row in rows]
        images = []
        for path, image, row in zip(paths, decode_each(paths, self.side, self._reading), rows, strict=True):
            if isinstance(image, str) or int.from_bytes(_digest(image)) != int(self.digests[row]):
                Entry(self.folder).discard()
                raise UserError(f"{shown(path)} has changed or gone since the run read it.")
            images.append(image)
        return np.stack(images)


def cached_pixels(
    paths: Sequence[str], side: int, reading: Reading = _DEFAULT, only_hashes: bool = False
) -> tuple[Pixels, dict[str, str]]:
    """The pixels of the files that can be read, in order, and why each of the others cannot."""
    files = [file for file, frame in map(file_and_frame, paths) if frame]  # A frame's own path has no size or date.
    key = f"{files_key([*paths, *files])}-{side}-{reading.fit}-{reading.pixel_rule}" + (
        "-hashes" if only_hashes else ""
    )
    is_fresh = False

    def fill(folder: Path) -> None:
        nonlocal is_fresh
        digests = bytearray()
        unreadable = {}
        is_fresh = True
        with (folder / "images.u8").open("wb", buffering=_BUFFER) as file:
            for path, image in zip(paths, decode_each(paths, side, reading), strict=True):
                if isinstance(image, str):
                    unreadable[path] = image
                else:
                    file.write(b"" if only_hashes else image.tobytes())
                    digests += _digest(image)
        np.save(folder / DIGESTS, np.frombuffer(digests, dtype=">u8").astype(np.uint64))
        (folder / "unreadable.json").write_text(json.dumps(unreadable))

    folder = cached_folder(_KIND, key, fill, [*paths, *files])
    unreadable = json.loads((folder / "unreadable.json").read_text())
    retried = decode_each(list(unreadable), side, reading) if unreadable and not is_fresh else ()
    if not all(isinstance(result, str) for result in retried):
        Entry(folder).discard()  # A share has come back, or a decoder has been installed.
        return cached_pixels(paths, side, reading, only_hashes)
    if only_hashes:
        return PixelsInFiles(folder, side, [path for path in paths if path not in unreadable], reading), unreadable
    return Pixels(folder, side), unreadable


def _digest(image: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(image).data).digest()[:8]
