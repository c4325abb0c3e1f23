"""The output of a backbone's frozen blocks, kept on disk from the first time that an image is used."""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

from fedshift.common.errors import UserError
from fedshift.common.models.fast_frozen import FastFrozen
from fedshift.common.storage.cache import Entry, writing_the_cache
from fedshift.common.storage.files import make_private
from fedshift.common.training.devices import to_device
from fedshift.datasets.images.pixel_cache import Pixels

_CHECKSUM = 4  # bytes


class FrozenCache:
    """One record per image in a sparse file: its half-precision values, then their checksum.

    A record that does not match its checksum is computed, whether it is missing, half written or damaged. So
    processes may share the file without a lock.
    """

    def __init__(self, pixels: Pixels, blocks: FastFrozen, device: torch.device) -> None:
        self._pixels = pixels
        self._blocks = blocks
        self._device = device
        self._shape = self._compute(np.array([0])).shape[1:]
        self._record = 2 * math.prod(self._shape) + _CHECKSUM
        self._entry = entry = Entry.of("frozen-3", f"{pixels.fingerprint}-{blocks.fingerprint}")
        self._path = entry.folder / "values.f16"
        self._create()
        entry.note_use()

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        values = np.zeros((len(rows), *self._shape), dtype=np.float16)
        missing = []
        if not self._path.exists():  # It was pruned.
            self._create()
        with writing_the_cache(), self._path.open("r+b") as file:
            for place, row in enumerate(rows.tolist()):
                file.seek(row * self._record)
                file.readinto(values[place].data)
                if file.read(_CHECKSUM) != _checksum(row, values[place]):
                    missing.append(place)
            if missing:
                values[missing] = self._compute(rows[missing])
            for place in missing:
                row = int(rows[place])
                file.seek(row * self._record)
                file.write(values[place].tobytes() + _checksum(row, values[place]))
        return torch.from_numpy(values)

    def _create(self) -> None:
        with writing_the_cache():
            make_private(self._entry.folder.parent)
            with self._entry.lock():
                self._entry.note_sources([str(self._pixels.folder / "images.u8")])
                make_private(self._entry.folder)
                self._path.touch(0o600)

    def _compute(self, rows: np.ndarray) -> np.ndarray:
        pixels = to_device(torch.from_numpy(self._pixels.take(rows)), self._device)
        values = self._blocks(pixels).half().cpu().numpy()
        if not np.isfinite(values).all():
            raise UserError("The backbone's output does not fit the cache's half precision. Use cache-frozen=false.")
        return values


def _checksum(row: int, values: np.ndarray) -> bytes:
    """Never zero, which is what a hole in the file holds."""
    return (zlib.crc32(values.data, row) or 1).to_bytes(_CHECKSUM)
