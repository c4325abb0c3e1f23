"""The workload as a fedshift method."""

from torch import nn
from workload import Network, mark_round

from fedshift.common.method import IncrementalMethod, Replies, Server, Setup, Tensors, Trunk


class TimedServer(Server):
    def finish_stage(self, replies: Replies) -> Tensors | None:
        weights = super().finish_stage(replies)
        mark_round()
        return weights


class Timed(IncrementalMethod):
    server = TimedServer
    mixed_precision = True

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        return Network()
