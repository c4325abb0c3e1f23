"""SCAFFOLD: control variates correct each client's gradients for its drift from the others.

Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning", ICML 2020.
"""

import torch
from torch import nn

from fedshift.common.method import Client, Replies, Sent, Server, Stage, Tensors, Update
from fedshift.strategies.cross_silo.fedavg import FedAvg


def zeros_for(model: nn.Module) -> Tensors:
    return {
        name: torch.zeros_like(parameter) for name, parameter in model.named_parameters() if parameter.requires_grad
    }


class ScaffoldClient(Client):
    """Its variate is its mean gradient over the round. Under plain SGD, that is the paper's option II."""

    def train(self) -> Update:
        own = zeros_for(self.model)
        own |= {name: kept for name, kept in self.state.get("variate", {}).items() if kept.shape == own[name].shape}
        self.correction = {name: self.received["variate"][name] - own[name] for name in own}
        self.gradients = zeros_for(self.model)
        self.fit(self.loss)
        self.state["variate"] = {name: summed / max(len(self.losses), 1) for name, summed in self.gradients.items()}
        return self.update(drift={name: self.state["variate"][name] - own[name] for name in own})

    def before_step(self) -> None:
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None:
                self.gradients[name] += parameter.grad
                parameter.grad += self.correction[name]


_RETURNS = {
    "weights": Sent("the model's weights", reduce="equal-mean"),
    "drift": Sent("the change in its mean gradient", reduce="sum", like=lambda server, client: zeros_for(server.model)),
}


class ScaffoldServer(Server):
    """It keeps the sum of the clients' variates, so their mean stays right when clients join."""

    declared_stages = (Stage("train", "sampled", returns=_RETURNS),)

    def inherit(self, weights: Tensors, state: dict[str, Tensors]) -> None:
        """Both halves start afresh for a weight that has grown."""
        fresh = zeros_for(self.model)
        kept = {name: summed for name, summed in state["variates"].items() if summed.shape == fresh[name].shape}
        super().inherit(weights, {"variates": fresh | kept})

    def begin_task(self) -> None:
        self.state.setdefault("variates", zeros_for(self.model))

    def broadcast(self) -> dict[str, Tensors]:
        return {"variate": {name: summed / self.turn.clients for name, summed in self.state["variates"].items()}}

    def finish_stage(self, replies: Replies) -> Tensors:
        drift = replies.totals["drift"]
        self.state["variates"] = {name: summed + drift[name] for name, summed in self.state["variates"].items()}
        return replies.totals["weights"]


class Scaffold(FedAvg):
    """Federated averaging with control variates against client drift."""

    name = "scaffold"
    server = ScaffoldServer
    client = ScaffoldClient
