"""Decoded pixels on disk. Every worker maps the same file, so memory holds them at most once."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedshift.common.files import cached_folder, files_key
from fedshift.datasets.decode import decode_each


@dataclass(frozen=True)
class Pixels:
    images: np.ndarray  # (count, side, side, 3) uint8, memory-mapped
    digests: np.ndarray  # (count,) uint64: a hash of each image's pixels

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.digests.tobytes()).hexdigest()[:32]


def cached_pixels(paths: Sequence[str], side: int) -> tuple[Pixels, dict[str, str]]:
    """The pixels of the files that can be read, in order, and why each of the others cannot."""

    def fill(folder: Path) -> None:
        digests, unreadable = bytearray(), {}
        with (folder / "images.u8").open("wb") as file:
            for path, image in zip(paths, decode_each(paths, side), strict=True):
                if isinstance(image, str):
                    unreadable[path] = image
                else:
                    file.write(content := image.tobytes())
                    digests += hashlib.sha256(content).digest()[:8]
        np.save(folder / "digests.npy", np.frombuffer(digests, dtype=">u8").astype(np.uint64))
        (folder / "unreadable.json").write_text(json.dumps(unreadable))

    folder = cached_folder("pixels-2", f"{files_key(paths)}-{side}", fill)
    digests = np.load(folder / "digests.npy", allow_pickle=False)
    shape = len(digests), side, side, 3
    images = np.memmap(folder / "images.u8", np.uint8, "r", shape=shape) if len(digests) else np.empty(shape, np.uint8)
    return Pixels(images, digests), json.loads((folder / "unreadable.json").read_text())
