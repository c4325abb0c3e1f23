"""Predicted labels, and the CSV file that holds them."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fedshift.common.files import first_bytes


class Prediction(NamedTuple):
    path: Path
    label: str
    confidence: float


def inert(text: str, prefix: str = "'") -> str:
    """Put a prefix before text that a spreadsheet would run as a formula."""
    is_formula = text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) and not re.fullmatch(r"-[\d.]+", text)
    return prefix + text if is_formula else text


def holds_predictions(path: Path) -> bool:
    header = as_csv([])
    return first_bytes(path, len(header)) == header


def as_csv(predictions: Iterable[Prediction]) -> bytes:
    """The prefix of a path keeps it a valid path."""
    writer = csv.writer(buffer := io.StringIO())
    writer.writerow(Prediction._fields)
    writer.writerows((inert(str(p.path), "./"), inert(p.label), f"{p.confidence:.6f}") for p in predictions)
    return buffer.getvalue().encode(errors="surrogateescape")
