"""Reading Hugging Face's Parquet files: the columns image and label, and domain unless a folder gives it."""

import json
import re
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from fedshift.common.errors import UserError
from fedshift.datasets.containers import Record, extracted, from_extra
from fedshift.datasets.items import Item, Listing


def list_parquet(root: Path, files: list[Path]) -> Listing:
    """The files of one hub repository lie in one folder below `root`, or in `root` itself."""
    repositories: dict[str, list[Path]] = {}
    for file in files:
        top = file.relative_to(root).parts[:-1][:1]
        if _split(file) not in ("extra", "validation"):
            repositories.setdefault(top[0] if top and top[0] != "data" else root.name, []).append(file)
    listing: Listing = {}
    for name, group in repositories.items():
        contents = cache(partial(extracted, group, partial(_records, name)))
        for domain in {domain for file in group for domain in _domains(name, file)}:
            if domain in listing:
                raise UserError(f"{root} holds Parquet files for the domain '{domain}' in two folders.")
            listing[domain] = partial(_of, contents, domain)
    return listing


def _of(contents: Any, domain: str) -> list[Item]:
    return contents()[domain]


def _split(file: Path) -> str:
    """Files are named `<split>-00000-of-00001.parquet`, or lie in a folder that is named after the split."""
    named = (
        re.match(r"(train|test|extra|validation)(?![a-z])", name.lower()) for name in (file.name, file.parent.name)
    )
    return next((found[1] for found in named if found), "train")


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
    return [None if value in (None, -1) else names[value] if names else str(value) for value in values]


def _domains(default: str, file: Path) -> list[str]:
    table = _open(file)
    if "domain" not in table.schema_arrow.names:
        return [default]
    return [name or default for name in _text(table, "domain", table.read(["domain"])["domain"].unique().to_pylist())]


def _records(default: str, file: Path) -> Iterator[Record]:
    table = _open(file)
    columns = [name for name in ("image", "domain", "label") if name in table.schema_arrow.names]
    for batch in table.iter_batches(256, columns=columns):
        values = batch.to_pydict()
        domains, labels = (_text(table, name, values.get(name, [None] * len(batch))) for name in ("domain", "label"))
        for image, domain, label in zip(values["image"], domains, labels, strict=True):
            content = image["bytes"] if isinstance(image, dict) else image
            yield Record(content or b"", domain or default, label, _split(file) == "test")
