"""Decoded pixels on disk. Every worker maps the same file, so memory holds them at most once."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedshift.common.files import cached_folder
from fedshift.datasets.decode import decode_all


@dataclass(frozen=True)
class Pixels:
    images: np.ndarray  # (count, side, side, 3) uint8, memory-mapped
    digests: np.ndarray  # (count,) uint64: a hash of each image's pixels

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.digests.tobytes()).hexdigest()[:32]


def cached_pixels(paths: Sequence[Path], side: int) -> Pixels:
    """Decode the files, unless the cache has them with their present names, sizes and modification times."""

    def fill(folder: Path) -> None:
        digests = []
        with (folder / "images.u8").open("wb") as file:
            for image in decode_all(paths, side):
                file.write(content := image.tobytes())
                digests.append(int.from_bytes(hashlib.sha256(content).digest()[:8]))
        np.save(folder / "digests.npy", np.array(digests, dtype=np.uint64))

    key = hashlib.sha256(str(side).encode())
    for path in paths:
        status = path.stat() if path.exists() else None  # Decoding names a broken link, along with the rest.
        key.update(ascii((str(path), status and (status.st_size, status.st_mtime_ns))).encode())
    folder = cached_folder("pixels-1", key.hexdigest()[:32], fill)
    images = np.memmap(folder / "images.u8", dtype=np.uint8, mode="r", shape=(len(paths), side, side, 3))
    return Pixels(images, np.load(folder / "digests.npy", allow_pickle=False))
