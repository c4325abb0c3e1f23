"""FADE: a shared discriminator tells sources from the target, though each client shows it only its own side.

Hong et al., "Federated Adversarial Debiasing for Fair and Transferable Representations", KDD 2021.
"""

import math
from itertools import islice

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.method import (
    OWN_WEIGHTS,
    AdaptationClient,
    AdaptationMethod,
    Batch,
    MethodOptions,
    Replies,
    Server,
    Setup,
    Stage,
    Tensors,
    Trunk,
    Update,
    average,
)
from fedshift.strategies.adaptation.bottleneck import WIDTH, BottleneckNet, decay
from fedshift.strategies.adaptation.source_only import TRAIN


class Options(MethodOptions):
    adversarial_rounds: int = Field(20, ge=0)
    adversarial_steps: int = Field(5, ge=1)
    adversarial_batch_size: int = Field(32, ge=2)
    squared: bool = False


def reverse_gradient(x: Tensor, strength: float) -> Tensor:
    """The values of `x`, with its gradient multiplied by −strength."""
    return x.detach() - strength * (x - x.detach())


def group_loss(logits: Tensor, is_source: bool, squared: bool) -> Tensor:
    loss = F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, is_source))
    return loss**2 / 2 if squared else loss


class Network(BottleneckNet):
    def __init__(self, trunk: Trunk, classes: int) -> None:
        super().__init__(trunk, classes)
        self.discriminator = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Dropout(0.5), nn.Linear(WIDTH, 1))


class FADEClient(AdaptationClient[Options, Network]):
    @property
    def progress(self) -> float:
        return (self.turn.round - self.settings.rounds) / self.options.adversarial_rounds

    def align(self) -> Update:
        """Only a few steps, since a discriminator that sees one label soon saturates."""
        steps = self.options.adversarial_steps
        optimizer = self.target_optimizer(decay=decay(self.progress))
        self.fit(
            self.adversarial_loss,
            optimizer,
            islice(self.batches(epochs=steps, size=self.options.adversarial_batch_size), steps),
        )
        return self.update()

    adapt = align

    def adversarial_loss(self, batch: Batch) -> Tensor:
        features = self.model.features(batch.x)
        is_source = self.name != self.settings.target
        strength = 2 / (1 + math.exp(-10 * self.progress)) - 1
        loss = group_loss(
            self.model.discriminator(reverse_gradient(features, strength)), is_source, self.options.squared
        )
        if is_source:
            loss = loss + F.cross_entropy(self.model.classifier(features), batch.y, label_smoothing=0.1)
        return loss


class FADEServer(Server[Options]):
    """`rounds` of source-only training, then short rounds that pair the target with one source."""

    align = Stage("align", "one-source", needs="none", returns=OWN_WEIGHTS)
    declared_stages = (TRAIN, align, Stage("adapt", "target", returns=OWN_WEIGHTS))

    @property
    def rounds(self) -> int:
        return self.settings.rounds + self.options.adversarial_rounds

    def stages(self) -> list[Stage]:
        self.paired: list[Update] = []
        return [TRAIN] if self.turn.round <= self.settings.rounds else list(self.declared_stages[1:])

    def finish_stage(self, replies: Replies) -> Tensors | None:
        if self.turn.stage == "align":
            self.paired = replies.updates
        elif self.paired:  # If the source failed, the discriminator saw one side only, and the round is void.
            return average([self.weights, self.paired[0].weights, replies.updates[0].weights], [0.5, 0.25, 0.25])
        return super().finish_stage(replies)


class FADE(AdaptationMethod):
    """Adversarial alignment through a shared, averaged discriminator."""

    name = "fade"
    options = Options
    server = FADEServer
    client = FADEClient
    presets = {"paper": {"adversarial-rounds": 500}, "cpu/demo": {"adversarial-rounds": 4}}

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        return Network(trunk, len(setup.classes))
