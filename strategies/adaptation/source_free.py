"""What SHOT, DECISION, TransDA and CPGA share: each source uploads one model, and the target adapts them alone."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.method import (
    CLASS_SUMS,
    OWN_WEIGHTS,
    AdaptationClient,
    AdaptationMethod,
    Batch,
    Images,
    MethodOptions,
    Replies,
    Sent,
    Server,
    Setup,
    Stage,
    Start,
    Tensors,
    Trunk,
    Update,
    UserError,
    select,
    to_device,
)
from fedshift.strategies.adaptation.bottleneck import BottleneckNet, annealed
from fedshift.strategies.adaptation.clusters import Clusters, cluster

PAPER = {
    "source-epochs": 50,
    "adapt-epochs": 15,
    "steps-per-epoch": 0,
    "lr": 1e-2,
    "backbone-lr-scale": 0.1,
    "weight-decay": 1e-3,
}


class SourceFreeOptions(MethodOptions):
    # 0 stands for rounds × local-epochs, the budget of the methods that take many rounds.
    source_epochs: int = Field(0, ge=0)
    adapt_epochs: int = Field(0, ge=0)
    adapt_batch_size: int | None = Field(None, ge=2)  # by default, batch-size


class Ensemble(nn.Module):
    """One network per source, in name order. The prediction is the mean of their probabilities."""

    def __init__(self, trunk: Trunk, setup: Setup) -> None:
        super().__init__()
        self.members = nn.ModuleList(BottleneckNet(copy.deepcopy(trunk), len(setup.classes)) for _ in setup.sources)

    def start_from(self, start: Start) -> None:
        member: Any
        for member in self.members:
            member.start_from(start)

    def forward(self, x: Tensor) -> Tensor:
        log_p = torch.stack([member(x).log_softmax(1) for member in self.members])
        return log_p.logsumexp(0) - math.log(len(self.members))


def _like_a_member(server: Server, client: str) -> Tensors:
    return select(server.weights, f"members.{server.setup.sources.index(client)}.")


class SourceFreeServer(Server):
    member = {"weights": Sent("the source's own network", like=_like_a_member)}
    train = Stage("train", "sources", send_weights=False, needs="all", returns=member)
    declared_stages = (train, Stage("adapt", "target", returns=OWN_WEIGHTS))

    @property
    def rounds(self) -> int:
        return 2

    def stages(self) -> list[Stage]:
        """A source needs the weights only if they hold a start."""
        stage = self.declared_stages[self.turn.round - 1]
        return [replace(stage, send_weights=True) if CLASS_SUMS in self.state else stage]

    def finish_stage(self, replies: Replies) -> Tensors:
        return self.weights | {name: tensor for update in replies.updates for name, tensor in update.weights.items()}


class SourceFreeClient(AdaptationClient):
    """Subclasses define `relabel` and `target_loss`, which work on `member`."""

    member: BottleneckNet
    network: type[Ensemble] = Ensemble

    def train(self) -> Update:
        """Train this source's network with label smoothing, and send the epoch that did best on a held-out tenth."""
        place = self.setup.sources.index(self.name)
        member = self.model.members[place]
        order = torch.randperm(len(self.data))
        held = self.data.for_validation(order[: len(order) // 10])
        kept = self.data.subset(order[len(order) // 10 :])
        best_score = -1
        best = {}

        def keep_if_best() -> None:
            nonlocal best_score, best
            score = 0
            if len(held):
                predicted = held.outputs(member).argmax(1).cpu().numpy()
                score = int((predicted == np.asarray(held.labels)).sum())
            if score >= best_score:
                best_score = score
                best = copy.deepcopy(member.state_dict(prefix=f"members.{place}."))

        def loss(batch: Batch) -> Tensor:
            return F.cross_entropy(member(batch.x), batch.y, label_smoothing=0.1)

        optimizer = self.optimizer(member, nesterov=True)
        self.fit(loss, optimizer, annealed(optimizer, self.epochs(kept, self.options.source_epochs, keep_if_best)))
        keep_if_best()
        return Update(self.name, len(self.data), {"weights": best})

    def adapt_alone(self) -> None:
        if not isinstance(self.model, self.network):
            raise UserError("That method adapts only a model that it has trained itself. Use --method shot.")
        self.adapt()

    def adapt(self) -> Update:
        for member in self.model.members:
            member.classifier.requires_grad_(False)
        self.adapt_members()
        return self.update()

    def adapt_members(self) -> None:
        for member in self.model.members:
            self.member = member
            self.adapt_member()

    def adapt_member(self) -> None:
        self.self_train(self.member)

    def self_train(self, *modules: nn.Module) -> None:
        optimizer = self.target_optimizer(*modules)
        self.relabel()
        self.fit(self.target_loss, optimizer, annealed(optimizer, self.target_batches()))

    def target_batches(self) -> Iterator[Batch]:
        return self.epochs(self.data, self.options.adapt_epochs, self.relabel, self.options.adapt_batch_size)

    def relabel(self) -> None:
        """Called before each epoch at the target."""
        raise NotImplementedError

    def rows_of(self, table: Tensor, batch: Batch) -> Tensor:
        return table[to_device(batch.index, self.device)]

    def clusters(self, network: BottleneckNet) -> Clusters:
        return cluster(*self.file_index(network))

    @torch.no_grad()
    def file_index(self, network: BottleneckNet) -> tuple[Tensor, Tensor]:
        """The features and the class probabilities of all the target's images."""
        features = self.data.outputs(network.features)
        return features, network.classifier(features).softmax(1)

    def epochs(
        self, images: Images, count: int, between: Callable[[], None], size: int | None = None
    ) -> Iterator[Batch]:
        epoch = 0
        for batch in self.batches(images, count or self.settings.rounds * self.settings.local_epochs, size):
            if batch.epoch > epoch:
                epoch = batch.epoch
                between()
            yield batch


class SourceFreeMethod(AdaptationMethod):
    server = SourceFreeServer
    presets = {"paper": PAPER, "paper/office-caltech10": {"source-epochs": 100}}

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        return Ensemble(trunk, setup)
