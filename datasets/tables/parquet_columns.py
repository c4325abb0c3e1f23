"""The columns of Parquet files, as text. A column of images is only named."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedshift.common.errors import UserError
from fedshift.datasets.reading.containers import from_extra
from fedshift.datasets.tables.columns import Column


def open_parquet(file: Path) -> Any:
    try:
        return from_extra("pyarrow.parquet", file).ParquetFile(file)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {error}") from error


def image_columns(file: Path) -> list[Column]:
    """They hold encoded images, bare or as Hugging Face wraps them."""
    schema = open_parquet(file).schema_arrow
    return [Column(field.name, (), "images") for field in schema if "binary" in str(field.type)]


def read_columns(files: Sequence[Path]) -> list[Column]:
    """Of all these files' rows together."""
    parts = [{column.name: column for column in _columns_of(file)} for file in files]
    kinds = {name: column.kind for part in parts for name, column in part.items()}
    sizes = [open_parquet(file).metadata.num_rows for file in files]
    return [
        Column(
            name, [value for part, size in zip(parts, sizes, strict=True) for value in _values(part, name, size)], kind
        )
        for name, kind in kinds.items()
    ]


def _values(part: dict[str, Column], name: str, size: int) -> Sequence[str]:
    return part[name].values if name in part and part[name].kind != "images" else [""] * size


def _columns_of(file: Path) -> list[Column]:
    """A column of class numbers has its names in the file's metadata. There, -1 stands for no label."""
    table, images = open_parquet(file), image_columns(file)
    described = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    columns = []
    for name in table.schema_arrow.names:
        if any(name == image.name for image in images):
            continue
        classes = features.get(name, {}).get("names") if isinstance(features.get(name), dict) else None
        try:
            values = [_text(value, classes) for value in table.read([name])[name].to_pylist()]
        except (OSError, ValueError, LookupError) as error:
            raise UserError(f"Cannot read the column '{name}' of {file}: {error}") from error
        columns.append(Column(name, values, "classes" if classes else "text"))
    return images + columns


def _text(value: Any, classes: list[str] | None) -> str:
    if value is None or value == -1 or value != value:  # NaN is how a data frame leaves it out.
        return ""
    return classes[value] if classes else str(value).strip()
