"""Labelling images with the model of a finished run. It needs only the run folder: no data, no model hub."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedshift.common.config.request import Request, read_config
from fedshift.common.config.resolve import resolve
from fedshift.common.errors import UserError
from fedshift.common.models.pretrained import Architecture
from fedshift.common.record.folder import RunFolder
from fedshift.common.record.predictions import Prediction
from fedshift.common.record.tensor_files import load_tensors
from fedshift.common.training.devices import pick_device
from fedshift.common.training.pixels import centre_crop, stored_side
from fedshift.common.wire import mismatch
from fedshift.datasets.decode import decode_all
from fedshift.datasets.folders import image_files
from fedshift.strategies import find_method


class Predictor:
    def __init__(self, run: Path, device: str = "auto") -> None:
        folder = RunFolder(run.absolute())
        if not folder.config.is_file():
            raise UserError(f"{run} is not a run folder: it has no {folder.config.name}.")
        if not folder.model.is_file():
            raise UserError(f"The run in {run} has not finished. Continue it with --resume.")
        config = resolve(Request([read_config(folder.config)]), find_method)
        weights, header = load_tensors(folder.model)
        self.settings, self.classes, self.device = config.settings, tuple(header["classes"]), pick_device(device)
        _, self.backbone, self.model = config.build(self.classes, Architecture(**header["architecture"]))
        if problem := mismatch(weights, self.model.state_dict()):
            raise UserError(f"{folder.model} does not fit the network that {folder.config.name} describes: {problem}.")
        self.model.load_state_dict(weights)
        self.model.to(self.device).eval()
        if self.backbone.frozen is not None:
            self.backbone.frozen.load_state_dict(load_tensors(folder.frozen)[0])
            self.backbone.frozen.to(self.device)

    @torch.no_grad()
    def probabilities(self, paths: Sequence[Path], batch_size: int = 32) -> Tensor:
        images, parts = decode_all(paths, stored_side(self.settings.image_size, self.settings.augment)), []
        while batch := list(islice(images, batch_size)):
            pixels = centre_crop(torch.from_numpy(np.stack(batch)), self.settings.image_size).to(self.device)
            parts.append(self.model(self.backbone.prepare(pixels)).softmax(1).cpu())
        return torch.cat(parts)

    def predict(self, paths: Sequence[Path]) -> list[Prediction]:
        confidences, labels = (part.tolist() for part in self.probabilities(paths).max(1))
        return [Prediction(*row) for row in zip(paths, [self.classes[i] for i in labels], confidences, strict=True)]


def find_images(paths: Sequence[Path]) -> list[Path]:
    found = []
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        if not (images := image_files(path) if path.is_dir() else [path]):
            raise UserError(f"There are no images in {path}.")
        found += images
    return found
