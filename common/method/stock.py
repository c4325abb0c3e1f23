"""A stock Flower strategy as the server half of a method."""

from collections.abc import Callable
from typing import ClassVar

import torch
from flwr.serverapp.strategy import Bulyan, FedMedian, FedTrimmedAvg, MultiKrum, Strategy
from torch import nn

from fedshift.common.errors import UserError
from fedshift.common.flower.stock import aggregate_with, instructions_of, memory_of, restore_memory
from fedshift.common.method.context import Setup
from fedshift.common.method.server import Server
from fedshift.common.method.traffic import OWN_WEIGHTS, Replies, Stage
from fedshift.common.method.weights import average
from fedshift.common.protocol.records import Tensors

_ROBUST = (FedMedian, FedTrimmedAvg, MultiKrum, Bulyan)  # Krum is a MultiKrum.
_MEMORY = "flower/"


class StockServer(Server):
    """The strategy is made anew for every round, and what it remembers is kept in `state`."""

    declared_stages = (Stage("train", "sampled", returns=OWN_WEIGHTS),)
    make: ClassVar[Callable[[], Strategy]]

    def __init__(self, setup: Setup, model: nn.Module) -> None:
        super().__init__(setup, model)
        strategy = type(self).make()
        if instructions := instructions_of(strategy):
            raise UserError(
                f"Flower's {type(strategy).__name__} sends its clients '{instructions[0]}', and does its job only if "
                "they act on that. flower_server only aggregates. Write the clients' part as a method's client half, "
                "as the guide to writing a method does for a proximal term."
            )

    def inherit(self, weights: Tensors, state: dict[str, Tensors]) -> None:
        """An optimiser starts afresh, since the network may have grown."""
        super().inherit(weights, {name: record for name, record in state.items() if not name.startswith(_MEMORY)})

    def finish_stage(self, replies: Replies) -> Tensors:
        strategy = type(self).make()
        kept = {name.removeprefix(_MEMORY): record for name, record in self.state.items() if name.startswith(_MEMORY)}
        number = int(kept.pop("")["rounds"]) + 1 if kept else 1
        restore_memory(strategy, kept)

        # An optimiser would drive BatchNorm's variances below zero, so it gets no buffers. A robust strategy must.
        is_robust = isinstance(strategy, _ROBUST)
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        names = [n for n, t in self.weights.items() if n in parameters or (is_robust and t.is_floating_point())]
        models = [{name: update.weights[name] for name in names} for update in replies.updates]
        examples = [update.examples for update in replies.updates]
        result = aggregate_with(strategy, number, {name: self.weights[name] for name in names}, models, examples)

        self.state[_MEMORY] = {"rounds": torch.tensor(number)}
        self.state |= {_MEMORY + name: record for name, record in memory_of(strategy).items()}
        rest = [{n: t for n, t in update.weights.items() if n not in result} for update in replies.updates]
        result |= _median(rest) if is_robust else average(rest, examples)
        return {name: result[name].to(tensor.dtype) for name, tensor in self.weights.items()}


def _median(models: list[Tensors]) -> Tensors:
    return {name: torch.stack([model[name] for model in models]).long().median(0).values for name in models[0]}
