"""What SHOT, DECISION, TransDA and CPGA share: each source uploads one model, and the target adapts them alone."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.method import (
    AdaptationClient,
    AdaptationMethod,
    Batch,
    Images,
    MethodOptions,
    Server,
    Setup,
    Stage,
    Tensors,
    Trunk,
    Update,
    select,
)
from fedshift.strategies.adaptation.bottleneck import BottleneckNet, annealed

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


class Clusters(NamedTuple):
    points: Tensor  # each image's features with a 1 appended, at unit length
    centroids: Tensor
    predicted: Tensor  # false for a class that the classifier gives to no image

    def similarity(self) -> Tensor:
        """Each image's cosine to each centroid; −∞ for classes that are never predicted."""
        return (self.points @ F.normalize(self.centroids, dim=1).T).masked_fill(~self.predicted, -torch.inf)


def cluster(features: Tensor, probabilities: Tensor) -> Clusters:
    """SHOT's centroids: weighted by probability at first, then recomputed from the images nearest to each."""
    points, classes = F.normalize(F.pad(features, (0, 1), value=1.0), dim=1), probabilities.shape[1]
    soft = probabilities.T @ points / (probabilities.sum(0)[:, None] + 1e-8)
    first = Clusters(points, soft, F.one_hot(probabilities.argmax(1), classes).any(0))
    members = F.one_hot(first.similarity().argmax(1), classes).T.to(points.dtype)
    counts = members.sum(1, keepdim=True)
    return first._replace(centroids=torch.where(counts > 0, members @ points / counts.clamp(min=1), soft))


class Ensemble(nn.Module):
    """One network per source, in name order. The prediction is the mean of their probabilities."""

    def __init__(self, trunk: Trunk, setup: Setup) -> None:
        super().__init__()
        self.members = nn.ModuleList(BottleneckNet(copy.deepcopy(trunk), len(setup.classes)) for _ in setup.sources)

    def forward(self, x: Tensor) -> Tensor:
        log_p = torch.stack([member(x).log_softmax(1) for member in self.members])
        return log_p.logsumexp(0) - math.log(len(self.members))


class SourceFreeServer(Server):
    @property
    def rounds(self) -> int:
        return 2

    def stages(self) -> list[Stage]:
        first = Stage("train", "sources", send_weights=False, needs="all")
        return [first if self.turn.round == 1 else Stage("adapt", "target")]

    def expected(self, client: str) -> dict[str, Tensors | None]:
        prefix = f"members.{self.setup.sources.index(client)}." if self.turn.round == 1 else ""
        return {"weights": select(self.weights, prefix)}

    def aggregate(self, updates: list[Update]) -> Tensors:
        return self.weights | {name: tensor for update in updates for name, tensor in update.weights.items()}


class SourceFreeClient(AdaptationClient):
    """Subclasses define `relabel` and `target_loss`, which work on `member`."""

    member: BottleneckNet

    def train(self) -> Update:
        """Train this source's network with label smoothing, and send the epoch that did best on a held-out tenth."""
        place = self.setup.sources.index(self.name)
        member, order = self.model.members[place], torch.randperm(len(self.data))
        held, kept = self.data.subset(order[: len(order) // 10]), self.data.subset(order[len(order) // 10 :])
        best_score, best = -1, {}

        def keep_if_best() -> None:
            nonlocal best_score, best
            score = (
                int((held.outputs(member).argmax(1).cpu().numpy() == np.asarray(held.labels)).sum()) if len(held) else 0
            )
            if score >= best_score:
                best_score, best = score, copy.deepcopy(member.state_dict(prefix=f"members.{place}."))

        def loss(batch: Batch) -> Tensor:
            return F.cross_entropy(member(batch.x), batch.y, label_smoothing=0.1)

        optimizer = self.optimizer(member, nesterov=True)
        self.fit(loss, optimizer, annealed(optimizer, self.epochs(kept, self.options.source_epochs, keep_if_best)))
        keep_if_best()
        return Update(self.name, len(self.data), {"weights": best})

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

    def clusters(self, network: BottleneckNet) -> Clusters:
        return cluster(*self.survey(network))

    @torch.no_grad()
    def survey(self, network: BottleneckNet) -> tuple[Tensor, Tensor]:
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
