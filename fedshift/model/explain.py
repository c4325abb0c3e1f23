"""What a model looks at: each part of an image is blurred in turn, and a map shows what that does to the label.

This is the occlusion of Zeiler and Fergus, "Visualizing and Understanding Convolutional Networks", ECCV 2014.
It needs no gradients, so it is the same for every method and backbone.
"""

import hashlib
import io
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor

from fedshift.common.errors import UserError
from fedshift.common.models.fast_frozen import FastFrozen
from fedshift.common.results.predictions import Prediction
from fedshift.common.storage.files import Output, first_bytes
from fedshift.common.text import shown
from fedshift.common.training.pixels import centre_crop, stored_side
from fedshift.datasets.images.decode import decode
from fedshift.datasets.images.frames import file_and_frame, in_frames
from fedshift.model.predict import Predictor

_STEPS = 12  # of the window, across the model's square. The window is two steps wide.
_BATCH = 16
_SHOWN_SIDE = 448
_FAINT = 0.5  # in log-odds. A map whose effects are all smaller stays pale.
_TITLE = "fedshift: what the model looks at"


class Explanation(NamedTuple):
    effects: np.ndarray  # for each pixel of the model's square: how far blurring it lowers the label's log-odds
    box: tuple[int, int, int, int]  # left, top, right and bottom of what is no black border


class Explainer:
    def __init__(self, predictor: Predictor) -> None:
        try:
            from captum.attr import Occlusion
        except ImportError as error:
            raise UserError("--explain needs captum. Install it with: pip install 'fedshift[explain]'") from error
        self._occlusion = Occlusion
        self._predictor = predictor
        backbone = predictor.backbone
        self._prepare = backbone.prepare if backbone.frozen is None else FastFrozen(backbone, predictor.device, "fp32")

    @torch.no_grad()
    def explain(self, path: Path, label: str) -> Explanation:
        """Black borders are left as they are, which saves time and does not smear the image into its padding."""
        square = self._seen(path, 1)
        box = left, top, right, bottom = square.getbbox() or (0, 0, *square.size)
        step = max(1, round(square.width / _STEPS))
        content = square.crop(box)
        blurred = content.filter(ImageFilter.GaussianBlur(step))

        def log_odds(variants: Tensor) -> Tensor:
            pixels = torch.zeros(len(variants), *square.size, 3, dtype=torch.uint8)
            pixels[:, top:bottom, left:right] = variants.round()
            return self._log_odds(pixels, label)

        window = min(2 * step, content.height), min(2 * step, content.width), 3
        found = self._occlusion(log_odds).attribute(
            _as_batch(content),
            sliding_window_shapes=window,
            strides=(step, step, 3),
            baselines=_as_batch(blurred),
            perturbations_per_eval=_BATCH,
        )
        effects = np.zeros(square.size)
        effects[top:bottom, left:right] = found[0, :, :, 0].numpy()
        return Explanation(effects, box)

    def draw(self, path: Path, prediction: Prediction) -> bytes:
        """A PNG file: the image as the model gets it, but sharper, and beside it the same under its map."""
        from matplotlib import colormaps
        from matplotlib.cm import ScalarMappable
        from matplotlib.colors import Normalize
        from matplotlib.figure import Figure
        from scipy.ndimage import gaussian_filter

        effects, (left, top, right, bottom) = self.explain(path, prediction.label)
        size = len(effects)
        picture = self._seen(path, max(1, _SHOWN_SIDE // size))
        effects = gaussian_filter(effects, size / _STEPS / 4)
        strongest = max(np.abs(effects).max(), _FAINT)
        colours = ScalarMappable(Normalize(-strongest, strongest), colormaps["bwr"])
        overlay = np.where(effects[..., None] > 0, [1.0, 0, 0, 0], [0, 0, 1.0, 0])
        overlay[..., 3] = 0.6 * np.abs(effects) / strongest

        figure = Figure((9, 4.8), layout="constrained")
        plain, mapped = panels = figure.subplots(1, 2)
        for axes in panels:
            axes.imshow(picture, extent=(0, size, size, 0))
        mapped.imshow(overlay, extent=(0, size, size, 0), interpolation="bilinear")
        for axes in (plain, mapped):
            axes.set(xlim=(left, right), ylim=(bottom, top))
            axes.set_axis_off()
        label = shown(prediction.label)
        figure.suptitle(f"{shown(path.name)[-60:]}: {label} ({prediction.confidence:.2f})", parse_math=False)
        bar = figure.colorbar(colours, ax=panels, location="bottom", shrink=0.5, aspect=40)
        bar.set_label(f"Red speaks for {label}, and blue against (change in log-odds)", parse_math=False)
        content = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(content, format="png", dpi=110, metadata={"Title": _TITLE, "Software": None})
        return content.getvalue()

    def _seen(self, path: Path, zoom: int) -> Image.Image:
        settings = self._predictor.settings
        pixels = decode(path, zoom * stored_side(settings.image_size, settings.augment), settings)
        return Image.fromarray(centre_crop(torch.tensor(pixels)[None], zoom * settings.image_size)[0].numpy())

    def _log_odds(self, pixels: Tensor, label: str) -> Tensor:
        """Unlike a probability, they still move when the model is sure."""
        predictor = self._predictor
        logits = predictor.classifier(self._prepare(pixels.to(predictor.device))).cpu() * predictor.calibration.scale
        is_label = torch.arange(len(predictor.classes)) == predictor.classes.index(label)
        return logits[:, is_label][:, 0] - logits[:, ~is_label].logsumexp(1)


class MapFolder:
    """Made before the work, it refuses a folder that it could not use."""

    def __init__(self, folder: Path, inputs: Sequence[Path]) -> None:
        self.folder = folder
        if (folder.exists() or folder.is_symlink()) and not folder.is_dir():
            raise UserError(f"--explain needs a folder, and {shown(folder)} is none.")
        if not folder.absolute().parent.is_dir():
            raise UserError(f"Cannot make {shown(folder)}: the folder above it does not exist.")
        if any(folder.resolve().is_relative_to(path.resolve()) for path in inputs):
            raise UserError(f"In {shown(folder)}, the maps would be taken for images. Choose a folder outside them.")

    def outputs(self, predictions: Sequence[Prediction], frames: int) -> list[tuple[Path, Prediction, Output]]:
        """One for each image, or for each frame of it that is read."""
        self.folder.mkdir(0o700, exist_ok=True)
        by_file = {str(prediction.path): prediction for prediction in predictions}
        paths = in_frames([prediction.path for prediction in by_file.values()], frames)
        return [(path, by_file[file_and_frame(str(path))[0]], self._output(path)) for path in paths]

    def _output(self, image: Path) -> Output:
        """Images of one name in several folders differ in the hash of their whole path."""
        digest = hashlib.sha256(bytes(image.absolute())).hexdigest()[:12]
        readable = re.sub(r"[^\w-]+", "_", image.stem).strip("_-")[:50] or "image"
        file = self.folder / f"{readable}-{digest}.png"
        if file.is_symlink():
            raise UserError(f"{shown(file)} is a link, and no earlier map. Choose another folder, or remove it.")
        return Output(file, "--explain", lambda path: _TITLE.encode() in first_bytes(path, 300))


def _as_batch(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image, np.float32))[None]
