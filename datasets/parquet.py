"""Reading Hugging Face's Parquet files: the columns image and label, and domain unless a folder gives it."""

import json
import re
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from fedshift.common.errors import UserError
from fedshift.datasets.containers import Record, extract, extracted_items, from_extra
from fedshift.datasets.items import Item, Listing, Split, split_named
from fedshift.datasets.survey import Survey, Unpacking

_SPLIT = re.compile(r"(?<![a-z])(train|test|extra|validation|valid|val|dev)(?![a-z])")
_WITHIN_A_REPOSITORY = ("data", "default", "cropped_digits", "train", "test", "extra", "validation")


def list_parquet(survey: Survey, files: list[Path]) -> Listing:
    """Files of the split `extra` are not read. Without a domain column, the folder names the domain."""
    repositories: dict[Path, list[Path]] = {}
    for file in files:
        if _split(file):
            folder = next(parent for parent in file.absolute().parents if parent.name not in _WITHIN_A_REPOSITORY)
            repositories.setdefault(folder, []).append(file)
    listing: Listing = {}
    for folder, group in repositories.items():
        contents = cache(partial(_items, survey, group))
        for domain in {domain for file in group for domain in _domains(file)}:
            if (domain or folder.name) in listing:
                raise UserError(f"There are Parquet files for the domain '{domain or folder.name}' in two folders.")
            listing[domain or folder.name] = partial(_of, contents, domain)
    return listing


def extract_parquet(files: list[Path]) -> Path:
    return extract(files, _records)


def _items(survey: Survey, files: list[Path]) -> dict[str, list[Item]]:
    return extracted_items(survey, extract_parquet(files), Unpacking("parquet", files))


def _of(contents: Any, domain: str) -> list[Item]:
    return contents().get(domain, [])


def _split(file: Path) -> Split | None:
    """The split is a word in the file's name, or the name of its folder."""
    found = _SPLIT.search(file.name.lower()) or _SPLIT.fullmatch(file.parent.name.lower())
    return split_named(found[1]) if found else "train"


def _open(file: Path) -> Any:
    try:
        table = from_extra("pyarrow.parquet", file).ParquetFile(file)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {error}") from error
    if "image" not in (columns := table.schema_arrow.names):
        raise UserError(f"{file} has no column 'image'. Its columns are: {', '.join(columns)}.")
    return table


def _text(table: Any, column: str, values: list[Any]) -> list[str | None]:
    """A column of class numbers has its names in the file's metadata. There, -1 stands for no label."""
    described = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    names = described.get("info", {}).get("features", {}).get(column, {}).get("names")
    name_of = names.__getitem__ if names else str
    return [None if value in (None, -1) else name_of(value) for value in values]


def _domains(file: Path) -> list[str]:
    table = _open(file)
    if "domain" not in table.schema_arrow.names:
        return [""]
    return [name or "" for name in _text(table, "domain", table.read(["domain"])["domain"].unique().to_pylist())]


def _records(file: Path) -> Iterator[Record]:
    table = _open(file)
    columns = [name for name in ("image", "domain", "label") if name in table.schema_arrow.names]
    for batch in table.iter_batches(256, columns=columns):
        values = batch.to_pydict()
        domains, labels = (_text(table, name, values.get(name, [None] * len(batch))) for name in ("domain", "label"))
        for image, domain, label in zip(values["image"], domains, labels, strict=True):
            content = image["bytes"] if isinstance(image, dict) else image
            yield Record(content or b"", domain or "", label, _split(file) or "train")
