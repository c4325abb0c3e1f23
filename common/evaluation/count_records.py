"""Counts as tensors, for a message or a file."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load, save

from fedshift.common.config.settings import Settings
from fedshift.common.evaluation.coarse import CoarseCounts
from fedshift.common.evaluation.counts import Counts
from fedshift.common.evaluation.metrics import AnyCounts
from fedshift.common.protocol.records import Tensors
from fedshift.common.storage.tensor_files import load_groups, save_groups

_DTYPES = {"ranks": torch.int32, "resampled_ranks": torch.int32}  # These are most of its size.
_COMPRESSED = "compressed"


def kind_of_counts(settings: Settings) -> type[AnyCounts]:
    return CoarseCounts if settings.deployed else Counts


def domain_record(domain: str) -> str:
    return f"counts/{domain}"


def as_record(counts: AnyCounts) -> Tensors:
    return {name: torch.from_numpy(part).to(_DTYPES.get(name, torch.int64)) for name, part in vars(counts).items()}


def from_record(record: Tensors) -> AnyCounts:
    kind = Counts if "resampled_ranks" in record else CoarseCounts
    return kind(**{name: tensor.numpy().astype(np.int64) for name, tensor in record.items()})


def compressed(record: Tensors) -> Tensors:
    """With many classes, most counts are zero."""
    content = zlib.compress(save({name: tensor.contiguous() for name, tensor in record.items()}), level=1)
    return {_COMPRESSED: torch.frombuffer(bytearray(content), dtype=torch.uint8)}


def expanded(record: Tensors) -> Tensors:
    """The inverse of `compressed`. It is not for what a real site sends, which could expand without bound."""
    return load(zlib.decompress(record[_COMPRESSED].numpy().tobytes())) if _COMPRESSED in record else record


def template(kind: type[AnyCounts], classes: int) -> Tensors:
    shapes = kind.shapes(classes)
    return {name: torch.zeros(shape, dtype=_DTYPES.get(name, torch.int64)) for name, shape in shapes.items()}


def save_counts(path: Path, by_site: Mapping[str, AnyCounts]) -> None:
    save_groups(path, {site: compressed(as_record(counts)) for site, counts in by_site.items()})


def load_counts(path: Path) -> dict[str, AnyCounts]:
    return {site: from_record(expanded(record)) for site, record in load_groups(path)[0].items()}
