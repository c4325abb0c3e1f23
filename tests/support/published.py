"""Tiny images whose shade tells their label, in the forms in which datasets are published."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def shade(label):
    """An image's grey level tells its class, so a misread label or axis shows."""
    return 20 * label + 10


def png(label):
    Image.new("L", (9, 7), int(shade(label))).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def parquet(path, columns, names):
    columns = columns | {"image": [{"bytes": png(label), "path": "../x.png"} for label in columns["image"]]}
    features = {column: {"names": values, "_type": "ClassLabel"} for column, values in names.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})}), path)
