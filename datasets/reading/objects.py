"""Images that Python code holds in memory, written to the cache as PNG files so that every reader treats them alike."""

import csv
import hashlib
import io
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from fedshift.common.config.reading import FileSettings
from fedshift.common.errors import UserError
from fedshift.common.storage.cache import cache_root, cached_folder, writing_the_cache
from fedshift.datasets.images.deep_pixels import is_a_negative
from fedshift.datasets.tables.columns import Column, asked_for, choose_columns

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_CHANNELS = (1, 3, 4)
_ROLES = ("label", "group", "split")
Example = tuple[Any, dict[str, Any]]  # an image, and what else is known of it, by column


def manifest_of(sites: Mapping[Any, Any], settings: FileSettings) -> Path:
    """The manifest of these sites' images. Equal data gives the same path, so that a run on it can resume."""
    if not sites:
        raise UserError("The data has no site. Give it as {'site name': dataset}.")
    with writing_the_cache():
        cache_root().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".objects-", dir=cache_root()) as scratch:
            key = _write(sites, Path(scratch), settings)
            folder = cached_folder("objects-1", key, lambda entry: _move(Path(scratch), entry))
    return folder / "manifest.csv"


def _move(source: Path, destination: Path) -> None:
    for path in list(source.iterdir()):
        shutil.move(path, destination)


def _write(sites: Mapping[Any, Any], folder: Path, settings: FileSettings) -> str:
    """Return a hash of all that was written. A column that the settings name keeps that name."""
    digest = hashlib.sha256()
    rows: list[dict[str, str]] = []
    for number, (site, data) in enumerate(sites.items()):
        names: list[str] = []
        cells = []
        try:
            for image, known in _examples(data, settings):
                name, content = f"{number:04d}-{len(names):08d}.png", as_png(image)
                (folder / name).write_bytes(content)
                digest.update(content)
                names.append(name)
                cells.append(known)
        except UserError as error:
            raise UserError(f"In the data of '{site}', at image {len(names)}: {error}") from None
        if not names:
            raise UserError(f"The data of '{site}' has no images.")
        chosen = choose_columns(_columns(data, cells), settings).settled(f"the data of '{site}'", _ROLES)
        for row, name in enumerate(names):
            rows.append({"path": name, "domain": site} | {role: each.values[row] for role, each in chosen.items()})
    roles = ["path", "domain", "label", *(role for role in _ROLES[1:] if any(row.get(role) for row in rows))]
    header = [role if role == "domain" else asked_for(role, settings) or role for role in roles]
    with (folder / "manifest.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *([row.get(role) for role in roles] for row in rows)])
    digest.update((folder / "manifest.csv").read_bytes())
    return digest.hexdigest()[:32]


def _columns(data: Any, cells: list[dict[str, Any]]) -> list[Column]:
    features = data.features if _is_hugging_face(data) else {}
    return [
        Column(
            name, [row.get(name) or "" for row in cells], "classes" if hasattr(features.get(name), "names") else "text"
        )
        for name in dict.fromkeys(name for row in cells for name in row)
    ]


def _is_hugging_face(data: Any) -> bool:
    return hasattr(data, "features") and hasattr(data, "with_format")


def _examples(data: Any, settings: FileSettings) -> Iterator[Example]:
    if _is_hugging_face(data):
        return _of_hugging_face(data, settings)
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
        yield image, {"label": _name(label), "group": _name(group)}


def _of_items(dataset: Any) -> Iterator[Example]:
    """An item is an image, or starts with an image and its label. torchvision's datasets name their `classes`."""
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    is_indexed = is_indexed and not isinstance(dataset, torch.utils.data.IterableDataset)
    classes = _class_names(dataset)
    items = (dataset[place] for place in range(len(dataset))) if is_indexed else dataset
    for item in items:
        if isinstance(item, Mapping):
            yield item.get("image"), _cells({key: value for key, value in item.items() if key != "image"}, {})
        else:
            image, label = (*item, None)[:2] if isinstance(item, tuple | list) else (item, None)
            yield image, {"label": _name(label, classes)}


def _class_names(dataset: Any) -> Any:
    """By the number that an item has. If a `target_transform` joins classes, the user's own numbers are the names."""
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    classes, transform = getattr(dataset, "classes", None), getattr(dataset, "target_transform", None)
    if classes is None or transform is None:
        return classes
    numbers = {}
    for number, name in enumerate(classes):
        with suppress(LookupError):  # It need not know the classes that a subset leaves out.
            numbers[name] = str(_name(transform(number)))
    is_renumbering = len(set(numbers.values())) == len(numbers) and all(map(str.isdigit, numbers.values()))
    return {int(number): name for name, number in numbers.items()} if is_renumbering else None


def _of_hugging_face(dataset: Any, settings: FileSettings) -> Iterator[Example]:
    features = dataset.features
    columns = [
        Column(name, (), "images" if type(each).__name__ == "Image" else "text") for name, each in features.items()
    ]
    if not (chosen := choose_columns(columns, settings).settled("its columns", ["path"])):
        raise UserError(f"it has no column of images, only {', '.join(features)}.")
    for row in dataset.with_format(None):
        yield row.pop(chosen["path"].name), _cells(row, features)


def _cells(row: Mapping[str, Any], features: Mapping[str, Any]) -> dict[str, str | None]:
    """Of the columns that hold one value each. A label or a group must."""
    single = [name for name, value in row.items() if name in _ROLES or isinstance(value, str | Number | None)]
    return {name: _name(row[name], getattr(features.get(name), "names", None)) for name in single}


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
    if names is None or not isinstance(value, int):
        return str(value)
    try:
        return str(names[value])
    except LookupError:
        raise UserError(f"its label is {value}, which is the number of none of its {len(names)} classes.") from None


def as_png(image: Any) -> bytes:
    picture = ImageOps.exif_transpose(image) if isinstance(image, Image.Image) else Image.fromarray(_pixels(image))
    if picture.mode.startswith("I;16"):  # in any byte order
        values = np.asarray(picture).astype(np.uint16)
        picture = Image.fromarray(~values if is_a_negative(image) else values)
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
    if array.dtype.type is np.uint16 and array.ndim == 2:  # in any byte order
        return array.astype(np.uint16)
    top = 1 if array.dtype.kind in "fb" else 255
    if array.dtype.kind not in "fbiu" or not ((array >= 0) & (array <= top)).all():
        raise UserError(
            "pixels must be whole numbers from 0 to 255, or floats from 0 to 1. "
            "Leave out any normalisation, which fedshift applies itself."
        )
    return np.rint(array * (255 / top)).astype(np.uint8)
