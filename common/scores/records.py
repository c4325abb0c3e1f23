"""Counts as tensors, for a message or a file."""

from pathlib import Path

import numpy as np
import torch

from fedshift.common.record.tensor_files import load_groups, save_groups
from fedshift.common.scores.counts import Counts, shapes
from fedshift.common.wire import Tensors

_DTYPES = {"ranks": torch.int32, "resampled_ranks": torch.int32}  # These are most of its size.


def as_record(counts: Counts) -> Tensors:
    return {name: torch.from_numpy(part).to(_DTYPES.get(name, torch.int64)) for name, part in vars(counts).items()}


def from_record(record: Tensors) -> Counts:
    return Counts(**{name: tensor.numpy().astype(np.int64) for name, tensor in record.items()})


def template(classes: int) -> Tensors:
    return {name: torch.empty(shape, dtype=_DTYPES.get(name, torch.int64)) for name, shape in shapes(classes).items()}


def save_counts(path: Path, by_site: dict[str, Counts]) -> None:
    save_groups(path, {site: as_record(counts) for site, counts in by_site.items()})


def load_counts(path: Path) -> dict[str, Counts]:
    return {site: from_record(record) for site, record in load_groups(path)[0].items()}
