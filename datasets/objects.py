"""Images that Python code holds in memory, written to the cache as PNG files so that every reader treats them alike."""

import csv
import hashlib
import io
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from fedshift.common.cache import cache_root, cached_folder, writing_the_cache
from fedshift.common.errors import UserError

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_CHANNELS = (1, 3, 4)
Example = tuple[Any, Any, Any]  # an image, its label or None, and its group or None


def manifest_of(sites: Mapping[Any, Any]) -> Path:
    """The manifest of these sites' images. Equal data gives the same path, so that a run on it can resume."""
    if not sites:
        raise UserError("The data has no site. Give it as {'site name': dataset}.")
    with writing_the_cache():
        cache_root().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".objects-", dir=cache_root()) as scratch:
            key = _write(sites, Path(scratch))
            folder = cached_folder("objects-1", key, lambda entry: _move(Path(scratch), entry))
    return folder / "manifest.csv"


def _move(source: Path, destination: Path) -> None:
    for path in list(source.iterdir()):
        shutil.move(path, destination)


def _write(sites: Mapping[Any, Any], folder: Path) -> str:
    """Return a hash of all that was written."""
    digest = hashlib.sha256()
    rows: list[list[Any]] = []
    for number, (site, data) in enumerate(sites.items()):
        before = len(rows)
        try:
            for image, label, group in _examples(data):
                name = f"{number:04d}-{len(rows) - before:08d}.png"
                content = as_png(image)
                (folder / name).write_bytes(content)
                digest.update(content)
                rows.append([name, site, label, group])
        except UserError as error:
            raise UserError(f"In the data of '{site}', at image {len(rows) - before}: {error}") from None
        if len(rows) == before:
            raise UserError(f"The data of '{site}' has no images.")
    columns = 4 if any(row[3] is not None for row in rows) else 3
    with (folder / "manifest.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(row[:columns] for row in [["path", "domain", "label", "group"], *rows])
    digest.update((folder / "manifest.csv").read_bytes())
    return digest.hexdigest()[:32]


def _examples(data: Any) -> Iterator[Example]:
    if hasattr(data, "features") and hasattr(data, "with_format"):
        return _of_hugging_face(data)
    if isinstance(data, tuple) and len(data) in (2, 3) and not isinstance(data[1], tuple | Image.Image):
        return _of_columns(data)
    if isinstance(data, str | Path | Mapping) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise UserError(f"it must be a dataset, or arrays as (images, labels), and not a {type(data).__name__}.")
    return _of_items(data)


def _of_columns(columns: tuple[Any, ...]) -> Iterator[Example]:
    images = columns[0]
    blank = [None] * len(columns[0])
    labels, groups = (blank if column is None else column for column in (*columns, None)[1:3])
    if not len(images) == len(labels) == len(groups):
        raise UserError(f"there are {len(images)} images, but {len(labels)} labels and {len(groups)} groups.")
    for image, label, group in zip(images, labels, groups, strict=True):
        yield image, _name(label), _name(group)


def _of_items(dataset: Any) -> Iterator[Example]:
    """An item is an image, or starts with an image and its label. torchvision's datasets name their `classes`."""
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    is_indexed = is_indexed and not isinstance(dataset, torch.utils.data.IterableDataset)
    owner = dataset
    while isinstance(owner, torch.utils.data.Subset):
        owner = owner.dataset
    items = (dataset[place] for place in range(len(dataset))) if is_indexed else dataset
    for item in items:
        if isinstance(item, Mapping):
            yield item.get("image"), _name(item.get("label")), _name(item.get("group"))
        else:
            image, label = (*item, None)[:2] if isinstance(item, tuple | list) else (item, None)
            yield image, _name(label, getattr(owner, "classes", None)), None


def _of_hugging_face(dataset: Any) -> Iterator[Example]:
    kinds = {type(feature).__name__: name for name, feature in reversed(dataset.features.items())}
    image = "image" if "image" in dataset.features else kinds.get("Image")
    label = "label" if "label" in dataset.features else kinds.get("ClassLabel")
    if image is None:
        raise UserError(f"it has no column of images, only {', '.join(dataset.features)}.")
    names = getattr(dataset.features.get(label), "names", None)
    for row in dataset.with_format(None):
        yield row[image], _name(row.get(label), names), _name(row.get("group"))


def _name(value: Any, names: Any = None) -> str | None:
    """A label of −1 stands for none, as it does in Hugging Face's datasets."""
    if value is None:
        return None
    values = np.asarray(value).ravel()
    if len(values) != 1:
        raise UserError(f"a label or a group must be one name or number, not {len(values)} values.")
    value = values[0].item() if isinstance(values[0], np.generic) else values[0]
    if value != value or (names is not None and value == -1):  # NaN is how a data frame leaves it out.
        return None
    return str(names[value] if names is not None and isinstance(value, int) else value)


def as_png(image: Any) -> bytes:
    picture = ImageOps.exif_transpose(image) if isinstance(image, Image.Image) else Image.fromarray(_pixels(image))
    if picture.mode in ("I", "F"):
        raise UserError("its pixels are 32-bit, so their range is unknown. Give it with 8 or 16 bits.")
    if picture.mode not in _PNG_MODES:
        picture = picture.convert("RGB")
    content = io.BytesIO()
    picture.save(content, "PNG", compress_level=1)
    return content.getvalue()


def _pixels(image: Any) -> np.ndarray:
    """Channels may come last or first; where the shape allows both, a tensor has them first and an array last."""
    is_tensor = isinstance(image, torch.Tensor)
    array = image.detach().cpu().numpy() if is_tensor else np.asarray(image)
    if array.ndim == 3 and array.shape[0] in _CHANNELS and (is_tensor or array.shape[2] not in _CHANNELS):
        array = np.moveaxis(array, 0, 2)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)):
        given = f"the shape {array.shape}" if array.ndim else f"a {type(image).__name__}"
        raise UserError(f"an image is a PIL image, or an array of height, width and channels, not {given}.")
    if array.dtype == np.uint16 and array.ndim == 2:
        return array
    top = 1 if array.dtype.kind in "fb" else 255
    if array.dtype.kind not in "fbiu" or not ((array >= 0) & (array <= top)).all():
        raise UserError(
            "pixels must be whole numbers from 0 to 255, or floats from 0 to 1. "
            "Leave out any normalisation, which fedshift applies itself."
        )
    return np.rint(array * (255 / top)).astype(np.uint8)
