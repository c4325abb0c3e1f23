"""A finished run's model as one plain module, with its frozen blocks and its preprocessing."""

import copy
import io
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedshift.common.errors import UserError
from fedshift.common.training.pixels import centre_crop, stored_side
from fedshift.datasets.images.decode import as_square, decode, read_picture
from fedshift.datasets.reading.objects import as_png
from fedshift.model.predict import Predictor


class WholeModel(nn.Module):
    """From (batch, 3, size, size) RGB values between 0 and 1 to logits, which are calibrated if the run was."""

    mean: Tensor
    std: Tensor
    shift: Tensor

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.classes, self.image_size = predictor.classes, predictor.settings.image_size
        self.frozen, self.model = copy.deepcopy((predictor.backbone.frozen or nn.Identity(), predictor.classifier))
        self._settings, self.scale = predictor.settings, predictor.calibration.scale
        self.register_buffer("shift", predictor.calibration.shift * (torch.arange(len(self.classes)) == 1))
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(getattr(predictor.backbone.architecture, name))[:, None, None])
        self.cpu().eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.scale * self.model(self.frozen((images - self.mean) / self.std)) + self.shift

    def preprocess(self, image: Any) -> Tensor:
        """One input of the model, as (3, size, size), from a file, a PIL image or an array."""
        side = stored_side(self.image_size, self._settings.augment)
        try:
            if isinstance(image, str | PathLike):
                pixels = decode(Path(image), side, self._settings)
            else:
                pixels = as_square(
                    read_picture(io.BytesIO(as_png(image)), self._settings.pixel_rule), side, self._settings
                )
        except (OSError, ValueError, OverflowError) as error:
            raise UserError(f"The image cannot be read: {error}") from error
        return centre_crop(torch.tensor(pixels)[None], self.image_size)[0].permute(2, 0, 1) / 255
