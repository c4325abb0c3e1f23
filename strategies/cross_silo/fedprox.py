"""FedProx: each client is held near the model that the round began with.

Li et al., "Federated Optimization in Heterogeneous Networks", MLSys 2020.
"""

from pydantic import Field
from torch import nn

from fedshift.common.method import Client, MethodOptions, Tensors
from fedshift.strategies.cross_silo.fedavg import FedAvg


class Options(MethodOptions):
    mu: float = Field(0.01, ge=0)


def pull(model: nn.Module, anchor: Tensors, strength: float) -> None:
    """Add the gradient of strength / 2 × ‖weights − anchor‖²."""
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            parameter.grad.add_(parameter.detach() - anchor[name], alpha=strength)


class FedProxClient(Client[Options]):
    def before_step(self) -> None:
        pull(self.model, self.received["weights"], self.options.mu)


class FedProx(FedAvg):
    """Federated averaging with a proximal term."""

    name = "fedprox"
    options = Options
    client = FedProxClient
