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


class GroupPrediction(NamedTuple):
    group: str  # The path of an image that has none.
    images: int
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
    headers = [",".join(kind._fields) for kind in (Prediction, GroupPrediction)]
    starts = tuple(f"{header}{rest}".encode() for header in headers for rest in ("\r\n", ",p_", ",un"))
    return first_bytes(path, max(map(len, starts))).startswith(starts)


def as_csv(predictions: Iterable[Prediction], more: Mapping[str, Sequence[object]] | None = None) -> bytes:
    """The prefix of a path keeps it a valid path. `more` are further columns, by their titles."""
    rows = [[inert(str(path), "./"), inert(label), f"{confidence:.6f}"] for path, label, confidence in predictions]
    return _table(Prediction._fields, rows, more or {})


def groups_as_csv(predictions: Iterable[GroupPrediction], more: Mapping[str, Sequence[object]]) -> bytes:
    rows = [[inert(each.group), str(each.images), inert(each.label), f"{each.confidence:.6f}"] for each in predictions]
    return _table(GroupPrediction._fields, rows, more)


def _table(titles: Sequence[str], rows: list[list[str]], more: Mapping[str, Sequence[object]]) -> bytes:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow([*titles, *more])
    writer.writerows([*row, *further] for row, *further in zip(rows, *more.values(), strict=True))
    return buffer.getvalue().encode(errors="surrogateescape")
