"""Records as one vector of whole numbers modulo 2⁶⁴, in which masks cancel exactly."""

import hashlib
import json
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from fedshift.common.protocol.records import Tensors


class OutOfRangeError(ValueError):
    """A value is not finite, or a sum of such values might overflow."""


def _scale(tensor: Tensor) -> int:
    """The closed-form sums are multiples of 2⁻³², so they stay exact. Weights get more range instead."""
    if not tensor.is_floating_point():
        return 1
    return 2**32 if tensor.dtype == torch.float64 else 2**28


def _in_order(records: Mapping[str, Tensors]) -> Iterator[tuple[str, str, Tensor]]:
    return ((record, name, records[record][name]) for record in sorted(records) for name in sorted(records[record]))


def length_of(records: Mapping[str, Tensors]) -> int:
    return sum(tensor.numel() for _, _, tensor in _in_order(records)) + 1


def layout_of(records: Mapping[str, Tensors]) -> bytes:
    """A hash of what each place in the vector stands for."""
    layout = [(record, name, list(tensor.shape)) for record, name, tensor in _in_order(records)]
    return hashlib.sha256(json.dumps(layout).encode()).digest()


def encode(records: Mapping[str, Tensors], shares: Mapping[str, int], clients: int) -> np.ndarray:
    """Each record counts its share of times, by default once. The last number is a checksum: the sum of the others."""
    vector = np.empty(length_of(records), dtype=np.int64)
    start = 0
    for record, name, tensor in _in_order(records):
        values = tensor.detach().to("cpu", torch.float64, copy=True).flatten()
        values.mul_(shares.get(record, 1) * _scale(tensor)).round_()
        if len(values) and not values.abs().max() < 2**62 / clients:
            raise OutOfRangeError(f"'{name}' in its '{record}' is NaN, or too large to be masked")
        vector[start : start + len(values)] = values.numpy()
        start += len(values)
    ring = vector.view(np.uint64)
    ring[-1] = ring[:-1].sum()
    return ring


def is_intact(total: np.ndarray) -> bool:
    """By its checksum: false if a mask is left in it, or a vector was garbled."""
    return bool(total[:-1].sum() == total[-1])


def decode(total: np.ndarray, like: Mapping[str, Tensors]) -> dict[str, Tensors]:
    """The sums, in double precision or as whole numbers."""
    sums: dict[str, Tensors] = {record: {} for record in like}
    start = 0
    for record, name, template in _in_order(like):
        values = torch.from_numpy(total[start : start + template.numel()].view(np.int64)).reshape(template.shape)
        sums[record][name] = values.double() / _scale(template) if template.is_floating_point() else values.clone()
        start += template.numel()
    return {record: {name: sums[record][name] for name in like[record]} for record in like}
