"""Reading `target-shares` and `target-labels`. Only the choice of a model sees them, and no method does."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError, suggest
from fedshift.common.evaluation.fall_back import Knowledge
from fedshift.common.names import match_domain
from fedshift.common.text import shown
from fedshift.datasets.images.decode import name_unreadable
from fedshift.datasets.partition.corpus import pixels_for
from fedshift.datasets.reading.file_index import FileIndex
from fedshift.datasets.tables.manifest import list_manifest


def knowledge_of(settings: Settings, classes: Sequence[str], digests: np.ndarray) -> Knowledge:
    """`digests` are the hashes of the target's images, by which those in the table are known."""
    shares = _shares(settings.target_shares, classes) if settings.target_shares else None
    labels = _labels(Path(settings.target_labels), settings, classes, digests) if settings.target_labels else {}
    return Knowledge(shares, labels)


def _shares(given: Sequence[str], classes: Sequence[str]) -> Tensor:
    shares = {}
    for entry in given:
        name, _, number = entry.rpartition(":")
        try:
            share = float(number.removesuffix("%"))
        except ValueError:
            share = math.nan
        if not (name and 0 <= share < math.inf):
            raise UserError(f"In target-shares, '{shown(entry)}' is not a class with its share, as in benign:70.")
        shares[_number_of(name.strip(), classes, "target-shares")] = share
    if missing := [name for label, name in enumerate(classes) if label not in shares]:
        raise UserError(f"target-shares lacks '{missing[0]}'. Give 0 for a class that the target does not have.")
    if not (whole := sum(shares.values())):
        raise UserError("In target-shares, every share is 0.")
    return torch.tensor([shares[label] / whole for label in sorted(shares)], dtype=torch.float64)


def _labels(table: Path, settings: Settings, classes: Sequence[str], digests: np.ndarray) -> dict[int, int]:
    if not table.is_file():
        raise UserError(f"target-labels names {shown(table)}, which is not a file.")
    columns = dict.fromkeys(("path_column", "label_column", "domain_column", "split_column"))
    reading = settings.model_copy(update=columns | {"group_by": "none"})
    domains = list_manifest(FileIndex(reading), table).values()
    items = [item for items_of in domains for item in items_of() if item.label]
    if not items:
        raise UserError(f"{shown(table)} has no labels.")
    pixels, unreadable = pixels_for(settings, [item.path for item in items], reading)
    if unreadable:
        raise UserError(name_unreadable(unreadable))
    places = {digest: place for place, digest in enumerate(digests.tolist())}
    labels = {}
    for item, digest in zip(items, pixels.digests.tolist(), strict=True):
        if digest not in places:
            raise UserError(f"target-labels lists {shown(item.path)}, which the target does not adapt to.")
        labels[places[digest]] = _number_of(str(item.label), classes, "target-labels")
    return labels


def _number_of(name: str, classes: Sequence[str], key: str) -> int:
    if (found := match_domain(name, classes)) is None:
        raise UserError(f"{key} names '{shown(name)}', which is not a class. {suggest(name, classes)}")
    return classes.index(found)
