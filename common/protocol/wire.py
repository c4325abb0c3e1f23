"""How named tensors travel in Flower records."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from torch import Tensor

Tensors = dict[str, Tensor]

WEIGHTS = "weights"
START = "start"  # the weights before adaptation
SUMMARY = "summary"  # sums of the training images' features
EVIDENCE = "evidence"  # what a target can tell without labels
FIGURES = "figures"  # in a config record, a real site's own scores
RESERVED = frozenset({"config", "metrics"})  # the names of the records in a message that are not tensors
REFUSAL = "fedshift refuses: "  # Starts the reason of an error reply that the user can mend.
WITHHELD = "withheld"  # The only metric of a client that has too few images to answer: their number.
LEFT_OUT = "left-out"  # A metric: the images whose classes have too few patients at a real site.
CALIBRATE = "calibrate"  # The stage in which clients send counts of their calibration images.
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


def size_of(content: RecordDict) -> int:
    """The bytes of a message's arrays and metrics. Its settings are left out: their size depends on paths."""
    return sum(record.count_bytes() for record in content.values() if not isinstance(record, ConfigRecord))


def all_finite(records: Mapping[str, Tensors]) -> bool:
    """NaN and infinity show in a tensor's sum, which is quick to take. A sum of finite values may overflow, though."""
    tensors = (tensor for record in records.values() for tensor in record.values())
    return all(math.isfinite(abs(tensor.sum().item())) or bool(tensor.isfinite().all()) for tensor in tensors)


def mismatch(tensors: Tensors, template: Tensors) -> str | None:
    """Say how `tensors` differ from `template` in names, shapes or dtypes, if they do."""
    if odd := tensors.keys() ^ template.keys():
        return f"'{min(odd)}' is {'unexpected' if min(odd) in tensors else 'missing'}"
    for name, tensor in tensors.items():
        if (tensor.dtype, tensor.shape) != (template[name].dtype, template[name].shape):
            found, wanted = (f"{each.dtype} {tuple(each.shape)}" for each in (tensor, template[name]))
            return f"'{name}' is {found}, not {wanted}"
    return None
