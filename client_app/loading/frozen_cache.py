"""The output of a backbone's frozen blocks, kept on disk from the first time that an image is used."""

import math
import zlib
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from fedshift.common.errors import UserError
from fedshift.common.models.fast_frozen import FastFrozen
from fedshift.common.storage.cache import FEATURES, Entry, feature_file, remove_orphans, writing_the_cache
from fedshift.common.storage.files import make_private
from fedshift.common.training.devices import to_device
from fedshift.datasets.images.pixel_cache import Pixels

_CHECKSUM = 4  # bytes


class FrozenCache:
    """A file for each image, named by the hash of its pixels: its half-precision values, then their checksum.

    A file that does not match its checksum is computed, whether it is missing, half written or damaged. So
    processes may share the folder without a lock.
    """

    def __init__(self, blocks: FastFrozen, device: torch.device, side: int) -> None:
        self._blocks = blocks
        self._device = device
        self._shape = self._compute(np.zeros((1, side, side, 3), dtype=np.uint8)).shape[1:]
        self._entry = Entry.of(FEATURES, f"{blocks.fingerprint}-{side}")
        self._entry.note_use()
        remove_orphans()

    def missing(self, digests: np.ndarray) -> int:
        return sum(not feature_file(self._entry, digest).exists() for digest in np.unique(digests).tolist())

    def read(self, pixels: Pixels, rows: np.ndarray, computing: Callable[[int], None]) -> Tensor:
        """`computing` is told how many of the images are not in the cache."""
        digests = pixels.digests[rows].tolist()
        values = np.zeros((len(rows), *self._shape), dtype=np.float16)
        missing = [place for place, digest in enumerate(digests) if not self._load(digest, values[place])]
        if missing:
            computing(len(missing))
            values[missing] = self._compute(pixels.take(rows[missing]))
            self._store({digests[place]: values[place] for place in missing})
        return torch.from_numpy(values)

    def _load(self, digest: int, values: np.ndarray) -> bool:
        with suppress(FileNotFoundError), feature_file(self._entry, digest).open("rb") as file:
            is_whole = file.readinto(values.data) == 2 * math.prod(self._shape)
            return is_whole and file.read() == _checksum(digest, values)
        return False

    def _store(self, computed: dict[int, np.ndarray]) -> None:
        with writing_the_cache():
            make_private(self._entry.folder.parent)
            make_private(self._entry.folder)
            for digest, values in computed.items():
                file = feature_file(self._entry, digest)
                file.touch(0o600)
                file.write_bytes(values.tobytes() + _checksum(digest, values))

    def _compute(self, images: np.ndarray) -> np.ndarray:
        values = self._blocks(to_device(torch.from_numpy(images), self._device)).half().cpu().numpy()
        if not np.isfinite(values).all():
            raise UserError("The backbone's output does not fit the cache's half precision. Use cache-frozen=false.")
        return values


def _checksum(digest: int, values: np.ndarray) -> bytes:
    return zlib.crc32(values.data, digest % 2**32).to_bytes(_CHECKSUM)
