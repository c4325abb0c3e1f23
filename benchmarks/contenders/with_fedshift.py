"""The workload as a fedshift method."""

from torch import nn
from workload import Network, mark_round

from fedshift.common.method import IncrementalMethod, Server, Setup, Tensors, Trunk, Update


class TimedServer(Server):
    def aggregate(self, updates: list[Update]) -> Tensors | None:
        weights = super().aggregate(updates)
        mark_round()
        return weights


class Timed(IncrementalMethod):
    server = TimedServer

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        return Network()
