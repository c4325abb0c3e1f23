"""Driving one of Flower's own strategies through a round, and reading what it remembers from its attributes."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.exception import AggregationError
from flwr.serverapp.strategy import Strategy

from fedshift.common.errors import RunError
from fedshift.common.protocol.records import Tensors


class _Nodes:
    """All that a strategy asks of a Grid. With too few nodes, it would wait for more."""

    def __init__(self, count: int) -> None:
        self._count = count

    def get_node_ids(self) -> Iterable[int]:
        return range(2, 2 + self._count)


def _inner(strategy: Strategy) -> Strategy:
    """Flower's privacy wrappers hold another strategy."""
    return getattr(strategy, "strategy", strategy)


def _grid_for(strategy: Strategy, clients: int) -> Any:
    wanted = (getattr(_inner(strategy), name, 0) for name in ("min_available_nodes", "min_train_nodes"))
    return _Nodes(max(clients, *wanted))


def instructions_of(strategy: Strategy) -> list[str]:
    """The names of all that it would send its clients, besides the unchanged model and the round's number."""
    model = _arrays({"weight": torch.arange(3.0)})
    original = [array.data for array in model.values()]
    with _quiet():
        messages = list(strategy.configure_train(1, model, ConfigRecord(), _grid_for(strategy, 2)))
    found: set[str] = set()
    for content in (message.content for message in messages):
        found.update(key for record in content.config_records.values() for key in record)
        for name, record in content.array_records.items():
            if [array.data for array in record.values()] != original:
                found.add(name)
    return sorted(found - {"server-round"})


def aggregate_with(
    strategy: Strategy, number: int, current: Tensors, models: list[Tensors], examples: list[int]
) -> Tensors:
    """What the strategy makes of the clients' models in round `number`."""
    inner = _inner(strategy)
    grid = _grid_for(strategy, len(models))
    with _quiet():
        list(strategy.configure_train(number, _arrays(current), ConfigRecord(), grid))
        replies = []
        for node, model, count in zip(grid.get_node_ids(), models, examples, strict=False):
            metrics = MetricRecord({getattr(inner, "weighted_by_key", "num-examples"): count})
            content = RecordDict({getattr(inner, "arrayrecord_key", "arrays"): _arrays(model), "metrics": metrics})
            replies.append(Message(content, reply_to=Message(RecordDict(), node, "train")))
        try:
            arrays, _ = strategy.aggregate_train(number, replies)
        except AggregationError as error:
            raise RunError(f"Flower's {type(strategy).__name__} cannot aggregate: {error}") from error
    if arrays is None:
        raise RunError(f"Flower's {type(strategy).__name__} made no model of {len(models)} replies. It may need more.")
    return {name: torch.from_numpy(array.numpy()) for name, array in arrays.items()}


def memory_of(strategy: Strategy) -> dict[str, Tensors]:
    """Its attributes that hold arrays, keyed by "<attribute>/<kind of container>"."""
    memory = {}
    for attribute, value in vars(strategy).items():
        if isinstance(value, ArrayRecord):
            kind = "record"
            arrays = {name: array.numpy() for name, array in value.items()}
        elif isinstance(value, dict):
            kind, arrays = "dict", value
        elif isinstance(value, list):
            kind = "list"
            arrays = {str(place): array for place, array in enumerate(value)}
        else:
            kind = "array"
            arrays = {"": value}
        if arrays and all(isinstance(array, np.ndarray | np.number) for array in arrays.values()):
            memory[f"{attribute}/{kind}"] = {name: torch.tensor(array) for name, array in arrays.items()}
    return memory


def restore_memory(strategy: Strategy, memory: dict[str, Tensors]) -> None:
    for key, tensors in memory.items():
        attribute, kind = key.split("/")
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        forms = {"dict": arrays, "list": list(arrays.values()), "array": arrays.get("")}
        setattr(strategy, attribute, _arrays(tensors) if kind == "record" else forms[kind])


def _arrays(tensors: Tensors) -> ArrayRecord:
    return ArrayRecord({name: Array(tensor.numpy()) for name, tensor in tensors.items()})


@contextmanager
def _quiet() -> Iterator[None]:
    """The strategy would log that it has sampled nodes, which is not so."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)
