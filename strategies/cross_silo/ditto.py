"""Ditto: beside the averaged model, each site trains one of its own that is held near it.

Li et al., "Ditto: Fair and Robust Federated Learning Through Personalization", ICML 2021.
"""

import copy

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.method import Batch, Client, LinearNet, MethodOptions, Setup, Trunk, Update
from fedshift.strategies.cross_silo.fedavg import FedAvg
from fedshift.strategies.cross_silo.fedprox import pull


class Options(MethodOptions):
    closeness: float = Field(0.1, ge=0)  # the paper's λ


class Network(nn.Module):
    def __init__(self, trunk: Trunk, classes: int) -> None:
        super().__init__()
        self.personal = LinearNet(trunk, classes)
        self.shared = copy.deepcopy(self.personal)

    def forward(self, x: Tensor) -> Tensor:
        return self.personal(x)


class DittoClient(Client[Options, Network]):
    anchor: dict[str, Tensor] | None = None

    def train(self) -> Update:
        began = copy.deepcopy(self.model.shared.state_dict())
        self.fit(self.shared_loss, self.optimizer(self.model.shared))
        self.anchor = began
        self.fit(self.loss, self.optimizer(self.model.personal))
        return self.update()

    def shared_loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.model.shared(batch.x), batch.y)

    def before_step(self) -> None:
        if self.anchor:
            pull(self.model.personal, self.anchor, self.options.closeness)


class Ditto(FedAvg):
    """Federated averaging, with a model of its own at each site."""

    name = "ditto"
    options = Options
    client = DittoClient

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        return Network(trunk, len(setup.classes))

    def local_weights(self, model: Network) -> list[str]:
        return list(model.personal.state_dict(prefix="personal."))

    def start_local_weights(self, model: Network) -> None:
        model.personal.load_state_dict(model.shared.state_dict())
