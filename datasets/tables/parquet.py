"""Reading Parquet files that hold their images, as Hugging Face's do."""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

from fedshift.common.config.reading import Reading
from fedshift.common.errors import UserError
from fedshift.datasets.reading.containers import Record, extract, extracted_images
from fedshift.datasets.reading.file_index import FileIndex, Unpacking
from fedshift.datasets.reading.items import Item, Listing, Split, in_folder_order, split_named
from fedshift.datasets.tables.columns import choose_columns
from fedshift.datasets.tables.parquet_columns import image_columns, open_parquet, read_columns
from fedshift.datasets.tables.rows import Row, read_rows

_SPLIT = re.compile(r"(?<![a-z])(train|test|extra|validation|valid|val|dev)(?![a-z])")
_WITHIN_A_REPOSITORY = ("data", "default", "cropped_digits", "train", "test", "extra", "validation")


def list_parquet(file_index: FileIndex, files: list[Path]) -> Listing:
    """Files of the split `extra` are not read. Without a domain column, the folder names the domain."""
    repositories: dict[Path, list[Path]] = {}
    for file in files:
        if _split(file):
            folder = next(parent for parent in file.absolute().parents if parent.name not in _WITHIN_A_REPOSITORY)
            repositories.setdefault(folder, []).append(file)
    listing: Listing = {}
    for folder, group in repositories.items():
        rows = _rows(file_index, group)
        images = cache(partial(_images, file_index, group))
        for domain in dict.fromkeys(row.domain for row in rows):
            if (domain or folder.name) in listing:
                raise UserError(f"There are Parquet files for the domain '{domain or folder.name}' in two folders.")
            listing[domain or folder.name] = partial(_items, images, rows, domain)
    return listing


def extract_parquet(files: list[Path], reading: Reading) -> Path:
    column = _image_column(files[0], reading)
    return extract(files, partial(_records, column), part=f"-{column.encode().hex()}")


def _image_column(file: Path, reading: Reading) -> str:
    if not (images := image_columns(file)):
        columns = ", ".join(open_parquet(file).schema_arrow.names)
        raise UserError(f"{file} has no column of images. Its columns are: {columns}.")
    return choose_columns(images, reading).settled(file, ["path"])["path"].name


def _rows(file_index: FileIndex, files: list[Path]) -> list[Row]:
    _image_column(files[0], file_index.reading)
    columns = read_columns(files)
    chosen = choose_columns(columns, file_index.reading).settled(files[0])
    file_index.columns += [column.name for column in columns]
    places = [f"{file}, row {row + 1}" for file in files for row in range(open_parquet(file).metadata.num_rows)]
    return read_rows(file_index, chosen, places)


def _images(file_index: FileIndex, files: list[Path]) -> list[Item]:
    folder = extract_parquet(files, file_index.reading)
    return [image for _, image in extracted_images(file_index, folder, Unpacking("parquet", files))]


def _items(images: Callable[[], list[Item]], rows: list[Row], domain: str) -> list[Item]:
    """A column of splits overrules the files' names."""
    items = [
        Item(image.path, row.label, row.split or image.split, row.group, row.client)
        for image, row in zip(images(), rows, strict=True)
        if row.domain == domain
    ]
    return in_folder_order(items)


def _split(file: Path) -> Split | None:
    """The split is a word in the file's name, or the name of its folder."""
    found = _SPLIT.search(file.name.lower()) or _SPLIT.fullmatch(file.parent.name.lower())
    return split_named(found[1]) if found else "train"


def _records(column: str, file: Path) -> Iterator[Record]:
    split = _split(file) or "train"
    for batch in open_parquet(file).iter_batches(256, columns=[column]):
        for image in batch[column].to_pylist():
            content = image["bytes"] if isinstance(image, dict) else image
            yield Record(content or b"", "", None, split)
