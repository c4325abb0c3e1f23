"""Decoded pixels on disk. Every worker maps the same file, so memory holds them at most once."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedshift.common.config.reading import Reading
from fedshift.common.errors import UserError
from fedshift.common.storage.cache import Entry, cached_folder
from fedshift.common.storage.files import files_key
from fedshift.datasets.images.decode import decode_each
from fedshift.datasets.images.frames import file_and_frame

_KIND = "pixels-4"
_DEFAULT = Reading()
_BUFFER = 2**22  # bytes; a write for each small image would keep interrupting the decoding threads


class Pixels:
    def __init__(self, folder: Path, side: int) -> None:
        self.digests: np.ndarray = np.load(folder / "digests.npy", allow_pickle=False)  # a hash of each image's pixels
        shape = len(self.digests), side, side, 3
        self.images: np.ndarray = (
            np.memmap(folder / "images.u8", np.uint8, "r", shape=shape) if shape[0] else np.empty(shape, np.uint8)
        )
        self.folder = folder
        self._checked = np.zeros(len(self.digests), dtype=bool)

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


def cached_pixels(paths: Sequence[str], side: int, reading: Reading = _DEFAULT) -> tuple[Pixels, dict[str, str]]:
    """The pixels of the files that can be read, in order, and why each of the others cannot."""
    files = [file for file, frame in map(file_and_frame, paths) if frame]  # A frame's own path has no size or date.
    key = f"{files_key([*paths, *files])}-{side}-{reading.fit}-{reading.pixel_rule}"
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
                    file.write(image.tobytes())
                    digests += _digest(image)
        np.save(folder / "digests.npy", np.frombuffer(digests, dtype=">u8").astype(np.uint64))
        (folder / "unreadable.json").write_text(json.dumps(unreadable))

    folder = cached_folder(_KIND, key, fill, [*paths, *files])
    unreadable = json.loads((folder / "unreadable.json").read_text())
    retried = decode_each(list(unreadable), side, reading) if unreadable and not is_fresh else ()
    if not all(isinstance(result, str) for result in retried):
        Entry(folder).discard()  # A share has come back, or a decoder has been installed.
        return cached_pixels(paths, side, reading)
    return Pixels(folder, side), unreadable


def _digest(image: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(image).data).digest()[:8]
