"""How named tensors travel in Flower records."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from torch import Tensor

from fedshift.common.protocol.records import Tensors

_LAYOUT = "layout"
_TIME_TO_LIVE = 30 * 86_400  # seconds. The server itself decides when to give a message up.


def pack(tensors: Mapping[str, Tensor]) -> ArrayRecord:
    """One flat array per dtype, since Flower pays per array, and one that lists the names and shapes."""
    groups: dict[str, list[np.ndarray]] = {}
    layout = []
    for name, tensor in tensors.items():
        array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy()
        groups.setdefault(array.dtype.name, []).append(array.ravel())
        layout.append((name, array.dtype.name, array.shape))
    arrays = {dtype: Array(np.concatenate(parts)) for dtype, parts in groups.items()}
    return ArrayRecord({**arrays, _LAYOUT: Array(np.frombuffer(json.dumps(layout).encode(), dtype=np.uint8))})


def layout_of(record: ArrayRecord) -> list[tuple[str, str, list[int]]]:
    """The name, dtype and shape of each tensor."""
    return json.loads(record[_LAYOUT].numpy().tobytes())


def unpack(record: ArrayRecord) -> Tensors:
    """The inverse of `pack`. Raises ValueError for anything that `pack` did not make."""
    try:
        flat = {dtype: torch.from_numpy(array.numpy()) for dtype, array in record.items() if dtype != _LAYOUT}
        tensors = {}
        for name, dtype, shape in layout_of(record):
            size = math.prod(shape)
            tensors[name] = flat[dtype][:size].reshape(shape)
            flat[dtype] = flat[dtype][size:]
    except (KeyError, TypeError, RuntimeError, EOFError) as error:
        raise ValueError(f"its arrays do not match their layout ({error!r})") from error
    if any(len(rest) for rest in flat.values()):
        raise ValueError("its arrays are longer than their layout")
    return tensors


def unpack_all(content: RecordDict) -> dict[str, Tensors]:
    return {name: unpack(record) for name, record in content.array_records.items()}


def addressed(
    nodes: Mapping[str, int], kind: str, config: Mapping[str, Any], records: Mapping[str, ArrayRecord]
) -> list[Message]:
    """A message to each client's node."""
    messages = []
    for name, node in nodes.items():
        content = RecordDict({"config": ConfigRecord({**config, "client": name}), **records})
        messages.append(Message(content, node, kind, ttl=_TIME_TO_LIVE))
    return messages


def sizes_of(content: RecordDict) -> dict[str, int]:
    """The bytes of a message's arrays and metrics, by record. The size of its settings would depend on paths."""
    return {name: record.count_bytes() for name, record in content.items() if not isinstance(record, ConfigRecord)}
