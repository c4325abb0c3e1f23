"""Predicted labels, and the CSV file that holds them."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fedshift.common.storage.files import first_bytes


class Prediction(NamedTuple):
    path: Path  # For an image in memory, its place among those that were given: Path("0"), and so on.
    label: str
    confidence: float


def inert(text: str, prefix: str = "'") -> str:
    """Put a prefix before text that a spreadsheet would run as a formula."""
    is_formula = text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) and not re.fullmatch(r"-[\d.]+", text)
    return prefix + text if is_formula else text


def labelled(paths: Sequence[Path], classes: Sequence[str], probabilities: Any, labels: Any) -> list[Prediction]:
    """The confidence is the probability of the label, which a threshold may put below a half."""
    rows = zip(paths, probabilities, labels, strict=True)
    return [Prediction(path, classes[label], float(row[label])) for path, row, label in rows]


def holds_predictions(path: Path) -> bool:
    columns = ",".join(Prediction._fields).encode()
    return first_bytes(path, len(columns) + 3).startswith((columns + b"\r\n", columns + b",p_", columns + b",un"))


def as_csv(predictions: Iterable[Prediction], more: Mapping[str, Sequence[object]] | None = None) -> bytes:
    """The prefix of a path keeps it a valid path. `more` are further columns, by their titles."""
    columns = more or {}
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow([*Prediction._fields, *columns])
    for row, (path, label, confidence) in enumerate(predictions):
        further = [column[row] for column in columns.values()]
        writer.writerow([inert(str(path), "./"), inert(label), f"{confidence:.6f}", *further])
    return buffer.getvalue().encode(errors="surrogateescape")
