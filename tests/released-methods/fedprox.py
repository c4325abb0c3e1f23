"""FedProx (Li et al., MLSys 2020): clients are held near the model that the round began with.

fedshift run --method examples/fedprox.py:FedProx --set mu=0.1
"""

from pydantic import Field
from torch import Tensor

from fedshift.common.method import Batch, Client, IncrementalMethod, MethodOptions


class Options(MethodOptions):
    mu: float = Field(0.01, ge=0)


class ProximalClient(Client):
    options: Options

    def loss(self, batch: Batch) -> Tensor:
        start = self.received["weights"]
        distance = sum((p - start[name]).square().sum() for name, p in self.model.named_parameters())
        return super().loss(batch) + self.options.mu / 2 * distance


class FedProx(IncrementalMethod):
    """Federated averaging with a proximal term."""

    name = "fedprox"
    options = Options
    client = ProximalClient
