"""FADA: adversarial alignment with each source, feature disentanglement, and dynamic attention over sources.

Peng et al., "Federated Adversarial Domain Adaptation", ICLR 2020. This is a reconstruction, made without the
authors' code. Features of single target images reach the server and every source, so a site must opt in.
"""

import math
import warnings
from typing import Any

import torch
from pydantic import Field
from scipy.cluster.vq import kmeans2
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from fedshift.common.method import (
    OWN_WEIGHTS,
    AdaptationClient,
    AdaptationMethod,
    AdaptationServer,
    Batch,
    Head,
    MethodOptions,
    Replies,
    Sent,
    Setup,
    Stage,
    Start,
    Tensors,
    Trunk,
    Update,
    UserError,
    average,
    frozen_copy,
    to_device,
)
from fedshift.strategies.adaptation.bottleneck import WIDTH
from fedshift.strategies.adaptation.parts import entropy, mlp

_FEATURES = Sent("feature vectors of the target's images, which reach every source", per_image=True)
_IDENTIFIER = Sent("a source's domain identifier", like=lambda server, _: mlp(server.model.trunk.width, 1).state_dict())


class Options(MethodOptions):
    shared_features: int = Field(512, ge=2)
    adversarial_weight: float = Field(0.1, ge=0)
    disentangle_weight: float = Field(0.01, ge=0)


def fixed(module: nn.Module, x: Tensor) -> Tensor:
    """Apply a module so that the gradient reaches `x` but not the module."""
    return functional_call(module, {name: p.detach() for name, p in module.named_parameters()}, x)


def mutual_information(joint_scores: Tensor, shuffled_scores: Tensor) -> Tensor:
    """The Donsker-Varadhan estimate."""
    return joint_scores.mean() - (shuffled_scores.flatten().logsumexp(0) - math.log(len(shuffled_scores)))


def scatter(features: Tensor, clusters: int) -> Tensor:
    """J: the distances within k-means clusters of the unit-length features, per image."""
    points = F.normalize(features, dim=1).cpu().double()
    with warnings.catch_warnings(action="ignore"):  # An empty cluster adds nothing to J.
        member = torch.from_numpy(kmeans2(points.numpy(), min(clusters, len(points)), minit="++", seed=0)[1])
    groups = [points[member == label] for label in member.unique()]
    return torch.stack([torch.cdist(group, group).sum() / (2 * len(group)) for group in groups]).sum() / len(points)


class Network(nn.Module):
    class_axes = {"classifier.weight": 0, "classifier.bias": 0}

    def __init__(self, trunk: Trunk, classes: int) -> None:
        super().__init__()
        self.trunk = trunk
        self.disentangler = mlp(trunk.width, 2 * WIDTH)
        self.classifier = nn.Linear(WIDTH, classes)

    @torch.no_grad()
    def start_from(self, start: Start) -> None:
        """Each value passes the ReLU as the difference of its positive and its negative part."""
        half = WIDTH // 2
        inner: Any = self.disentangler[0]
        outer: Any = self.disentangler[2]
        first, second = start.through(half)
        both_signs = Head(torch.cat([first.weight, -first.weight]), torch.cat([first.bias, -first.bias]))
        both_signs.copy_into(inner, self.trunk.length)
        outer.weight[:half] = torch.cat([torch.eye(half), -torch.eye(half)], dim=1)
        outer.bias[:half] = 0
        Head(F.pad(second.weight, (0, half)), second.bias).copy_into(self.classifier)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.disentangler(self.trunk(x))[:, :WIDTH])


class Helpers(nn.Module):
    """The networks that stay with a source. Only its domain identifier is ever sent."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.domain_identifier = mlp(width, 1)
        self.class_identifier = mlp(WIDTH, classes)
        self.critic = mlp(2 * WIDTH, 1)
        self.reconstructor = mlp(2 * WIDTH, width)


class FADAClient(AdaptationClient[Options, Network]):
    def share(self) -> Update:
        features = self.data.sample(self.options.shared_features).outputs(self.model.trunk)
        return Update(self.name, len(features), {"features": {"values": features}})

    def train(self) -> Update:
        self.helpers = Helpers(self.model.trunk.width, len(self.setup.classes)).to(self.device)
        if "helpers" in self.state:
            self.helpers.load_state_dict(self.state["helpers"])
        self.fit(self.loss, self.optimizer(self.model, self.helpers))
        self.state["helpers"] = self.helpers.state_dict()
        return self.update(identifier=self.helpers.domain_identifier.state_dict())

    def loss(self, batch: Batch) -> Tensor:
        """All the players in one step. Each term reaches only its own player, through `fixed` and `detach`."""
        helpers = self.helpers
        features = self.model.trunk(batch.x)
        shared = self.received["features"]["values"]
        parts = self.model.disentangler(features)
        invariant, specific = parts.chunk(2, dim=1)
        classes = F.cross_entropy(self.model.classifier(invariant), batch.y)
        classes = classes + F.cross_entropy(helpers.class_identifier(specific), batch.y)

        target = shared[to_device(torch.randint(len(shared), (len(features),)), self.device)]
        identifier = helpers.domain_identifier
        identify = F.softplus(-identifier(features.detach())) + F.softplus(identifier(target))
        align = F.softplus(-fixed(identifier, features)).mean()

        shuffled = specific[to_device(torch.randperm(len(specific)), self.device)]
        pairs = parts, torch.cat([invariant, shuffled], dim=1)
        disentangle = (
            -entropy(fixed(helpers.class_identifier, specific)).mean()
            + mutual_information(*(fixed(helpers.critic, pair) for pair in pairs))
            - mutual_information(*(helpers.critic(pair.detach()) for pair in pairs))
            + F.mse_loss(helpers.reconstructor(parts), features.detach())
        )
        weighted = self.options.adversarial_weight * align + self.options.disentangle_weight * disentangle
        return classes + identify.mean() + weighted

    def adapt(self) -> Update:
        """Average the sources by how much each tightens the target's clusters, then align with them."""
        names = [name for name in self.setup.sources if f"source/{name}" in self.received]
        models = [self.received[f"source/{name}"] for name in names]
        sample = self.data.sample(self.options.shared_features)
        classes = len(self.setup.classes)
        before, *after = (scatter(sample.outputs(frozen_copy(self.model, w).trunk), classes) for w in (None, *models))
        self.attention = (before - torch.stack(after)).softmax(0).tolist()
        self.model.load_state_dict(average(models, self.attention))
        blank = mlp(self.model.trunk.width, 1).to(self.device)
        self.identifiers = [frozen_copy(blank, self.received[f"identifier/{name}"]) for name in names]
        self.fit_target(self.target_loss)
        return self.update()

    def target_loss(self, batch: Batch) -> Tensor:
        features = self.model.trunk(batch.x)
        each = torch.stack([F.softplus(-identifier(features)).mean() for identifier in self.identifiers])
        attention = to_device(torch.tensor(self.attention, dtype=each.dtype), self.device)
        return (self.options.adversarial_weight * each) @ attention


class FADAServer(AdaptationServer):
    declared_stages = (
        Stage("share", "target", returns={"features": _FEATURES}),
        Stage("train", "sources", returns=OWN_WEIGHTS | {"identifier": _IDENTIFIER}),
        Stage("adapt", "target", returns=OWN_WEIGHTS),
    )

    def broadcast(self) -> dict[str, Tensors]:
        if self.turn.stage != "adapt":
            return self.features if self.turn.stage == "train" else {}
        return super().broadcast() | {f"identifier/{u.client}": u.records["identifier"] for u in self.source_updates}

    def finish_stage(self, replies: Replies) -> Tensors | None:
        if self.turn.stage != "share":
            return super().finish_stage(replies)
        self.features = replies.updates[0].records
        return None

    def merge(self, sources: list[Update], target: Update) -> Tensors:
        return target.weights


class FADA(AdaptationMethod):
    """Adversarial alignment and disentanglement (a reconstruction; sends per-image features)."""

    name = "fada"
    options = Options
    server = FADAServer
    client = FADAClient

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        if not list(trunk.parameters()):
            raise UserError("fada aligns the backbone's features, so it needs trainable-blocks=1 or added-blocks=1.")
        return Network(trunk, len(setup.classes))
