"""FedEWC: a quadratic penalty holds the weights that mattered to earlier tasks.

Kirkpatrick et al., "Overcoming catastrophic forgetting in neural networks", PNAS 2017.
"""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.method import (
    Batch,
    Client,
    Images,
    IncrementalMethod,
    MethodOptions,
    Replies,
    Sent,
    Server,
    Stage,
    Tensors,
    Update,
    average,
)


class Options(MethodOptions):
    ewc_weight: float = Field(300.0, ge=0)
    fisher_images: int = Field(512, ge=1)


def trainable(model: nn.Module) -> Tensors:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def fisher_diagonal(model: nn.Module, images: Images) -> Tensors:
    """The mean squared gradient of log p(y|x). Each image is squared on its own, in evaluation mode."""
    fisher = {name: torch.zeros_like(p) for name, p in trainable(model.eval()).items()}
    for image in images.in_order(batch_size=1):
        loss = F.cross_entropy(model(image.x), image.y)
        gradients = torch.autograd.grad(loss, list(trainable(model).values()), materialize_grads=True)
        for total, gradient in zip(fisher.values(), gradients, strict=True):
            total.addcmul_(gradient, gradient, value=1 / len(images))
    return fisher


def penalty(model: nn.Module, anchor: Tensors, stiffness: Tensors) -> Tensor:
    """½ Σ stiffness × (θ − θ*)², where the stiffness is λF."""
    terms = [(stiffness[name] * (p - anchor[name]).square()).sum() for name, p in trainable(model).items()]
    return torch.stack(terms).sum() / 2


class EWCClient(Client[Options]):
    def train(self) -> Update:
        # Beyond 1/lr, a step of SGD would overshoot the anchor.
        weight = self.options.ewc_weight
        cap = 1 / self.settings.lr
        self.stiffness = {name: (weight * f).clamp(max=cap) for name, f in self.received.get("fisher", {}).items()}
        return super().train()

    def loss(self, batch: Batch) -> Tensor:
        loss = super().loss(batch)
        return loss + penalty(self.model, self.received["anchor"], self.stiffness) if self.stiffness else loss

    def measure(self) -> Update:
        images = self.data.sample(self.options.fisher_images)
        return Update(self.name, len(images), {"fisher": fisher_diagonal(self.model, images)})


def _like_parameters(server: Server, client: str) -> Tensors:
    return trainable(server.model)


class EWCServer(Server):
    fisher = Sent("the mean squared gradient of each weight, once per task", reduce="mean", like=_like_parameters)
    declared_stages = (Stage("train", "sampled"), Stage("measure", "sampled", returns={"fisher": fisher}))

    def inherit(self, weights: Tensors, state: dict[str, Tensors]) -> None:
        """Nothing holds the weights of a new class."""
        zeros = {name: torch.zeros_like(tensor) for name, tensor in self.weights.items()}
        super().inherit(weights, {name: self.grown(record, zeros) for name, record in state.items()})

    def stages(self) -> list[Stage]:
        return super().stages()[: 2 if self.turn.round == self.rounds else 1]

    def broadcast(self) -> dict[str, Tensors]:
        return self.state if self.turn.stage == "train" else {}

    def finish_stage(self, replies: Replies) -> Tensors | None:
        if self.turn.stage == "train":
            return super().finish_stage(replies)
        fisher = replies.totals["fisher"]
        if "fisher" in self.state:  # a running mean over the tasks
            fisher = average([self.state["fisher"], fisher], [self.turn.task, 1])
        self.state = {"fisher": fisher, "anchor": {name: self.weights[name] for name in fisher}}
        return None


class FedEWC(IncrementalMethod):
    """A Fisher-weighted penalty on moving away from the previous task's weights."""

    name = "fedewc"
    mixed_precision = True
    options = Options
    server = EWCServer
    client = EWCClient
