"""The output of a backbone's frozen blocks, kept on disk from the first time that an image is used."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedshift.common.files import cached_folder
from fedshift.common.models.backbone import Backbone
from fedshift.common.training.devices import arithmetic, to_device
from fedshift.datasets.cache import Pixels


class FrozenCache:
    """One record per image in a sparse file: its half-precision values, then a byte that says they are complete.

    Processes may share the file without a lock, since they write the same values and the byte goes last.
    """

    def __init__(self, pixels: Pixels, backbone: Backbone, device: torch.device) -> None:
        self._pixels, self._backbone, self._device = pixels, backbone, device
        self._shape = self._compute(np.array([0])).shape[1:]
        self._record = 2 * math.prod(self._shape) + 1

        def create(folder: Path) -> None:
            with (folder / "values.f16").open("wb") as file:
                file.truncate(self._record * len(pixels.images))

        key = f"{pixels.fingerprint}-{backbone.fingerprint}-{arithmetic(device)}"
        self._path = cached_folder("frozen-2", key, create) / "values.f16"

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        values = np.empty((len(rows), *self._shape), dtype=np.float16)
        missing = []
        with self._path.open("r+b") as file:
            for place, row in enumerate(rows.tolist()):
                file.seek((row + 1) * self._record - 1)
                if file.read(1) == b"\1":
                    file.seek(row * self._record)
                    file.readinto(values[place].data)
                else:
                    missing.append(place)
            if missing:
                values[missing] = self._compute(rows[missing])
            for place in missing:
                file.seek(int(rows[place]) * self._record)
                file.write(values[place].tobytes() + b"\1")
        return torch.from_numpy(values)

    def _compute(self, rows: np.ndarray) -> np.ndarray:
        pixels = to_device(torch.from_numpy(self._pixels.images[rows]), self._device)
        # On a CPU, one image at a time: rounding then cannot depend on which images were missing together.
        groups = pixels.split(1 if self._device.type == "cpu" else len(pixels))
        with torch.autocast(self._device.type, enabled=False):  # A loss may ask for images under mixed precision.
            return torch.cat([self._backbone.prepare(group) for group in groups]).half().cpu().numpy()
