"""CPGA: generate class prototypes from a source's classifier, then align the target's features with them.

Qiu et al., "Source-free Domain Adaptation via Avatar Prototype Generation and Adaptation", IJCAI 2021.
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.method import Batch, Limit, to_device
from fedshift.strategies.adaptation.bottleneck import WIDTH
from fedshift.strategies.adaptation.clusters import cluster
from fedshift.strategies.adaptation.parts import entropy, mlp
from fedshift.strategies.adaptation.source_free import SourceFreeClient, SourceFreeMethod, SourceFreeOptions

_NOISE = 100
_TAU = 0.07


class Options(SourceFreeOptions):
    generator_steps: Annotated[int, Limit(1_000_000)] = Field(1000, ge=1)
    memory_weight: float = Field(5.0, ge=0)
    neighbour_weight: float = Field(0.05, ge=0)


def cosine(a: Tensor, b: Tensor) -> Tensor:
    return F.normalize(a, dim=-1) @ F.normalize(b, dim=-1).T


def separation_loss(generated: Tensor, labels: Tensor, references: Tensor) -> Tensor:
    """InfoNCE against one other prototype of each class, with a margin of 0.5 on the positive."""
    return F.cross_entropy(cosine(generated, references) - 0.5 * F.one_hot(labels, len(references)), labels)


def memory_loss(predictions: Tensor, memory: Tensor) -> Tensor:
    """Early-learning regularisation: agree with the running mean of one's earlier predictions."""
    return (1 - (predictions * memory).sum(1)).clamp(min=1e-4).log().mean()


def neighbour_loss(features: Tensor, bank: Tensor, index: Tensor) -> Tensor:
    """The entropy of each image's similarity to all other target images. `index` is its own row of the bank."""
    itself = F.one_hot(index, len(bank)).bool()
    return entropy((cosine(features, bank) / 0.05).masked_fill(itself, -1e4)).mean()


class Generator(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(classes, _NOISE)
        self.body = mlp(_NOISE, WIDTH, hidden=1024)

    def forward(self, labels: Tensor) -> Tensor:
        return self.body(torch.rand(len(labels), _NOISE, device=labels.device) * self.embedding(labels))


class CPGAClient(SourceFreeClient):
    options: Options

    def adapt_member(self) -> None:
        self.all_classes = torch.arange(len(self.setup.classes), device=self.device)
        self.generator = self.train_generator()
        self.projector = mlp(WIDTH, WIDTH).to(self.device)
        self.memory = torch.zeros(len(self.data), len(self.all_classes), device=self.device)
        self.self_train(self.member, self.projector)

    def train_generator(self) -> Generator:
        """Stage 1. A batch here is 128 wanted classes, and its `epoch` is the step."""
        generator = Generator(len(self.all_classes)).to(self.device)

        def loss(batch: Batch) -> Tensor:
            generated = generator(batch.y)
            value = F.cross_entropy(self.member.classifier(generated), batch.y)
            if batch.epoch >= 30:
                value = value + separation_loss(generated, batch.y, generator(self.all_classes))
            return value

        wanted = torch.randint(len(self.all_classes), (self.options.generator_steps, 128)).to(self.device)
        batches = (Batch(labels, torch.arange(128), labels, step) for step, labels in enumerate(wanted))
        self.fit(loss, self.optimizer(generator, lr=0.01), batches)
        return generator.requires_grad_(False)

    def relabel(self) -> None:
        self.prototypes = self.generator(self.all_classes.repeat(2))
        self.bank, probabilities = self.file_index(self.member)
        self.confidence, self.labels = (cluster(self.bank, probabilities).similarity() / _TAU).softmax(1).max(1)

    def target_loss(self, batch: Batch) -> Tensor:
        """Stage 2. For InfoNCE, each image meets one of the two prototypes of each class, drawn at random."""
        index = to_device(batch.index, self.device)
        features = self.member.features(batch.x)
        similarity = (cosine(self.projector(features), self.projector(self.prototypes)) / _TAU).unflatten(1, (2, -1))
        drawn = torch.where(torch.rand_like(similarity[:, 0]) < 0.5, similarity[:, 0], similarity[:, 1])
        alignment = (self.confidence[index] * F.cross_entropy(drawn, self.labels[index], reduction="none")).mean()

        predictions = similarity.mean(1).softmax(1)
        self.memory[index] = 0.9 * self.memory[index] + 0.1 * predictions.detach()
        self.bank[index] = features.detach().float()
        return (
            alignment
            + self.options.memory_weight * memory_loss(predictions, self.memory[index])
            + self.options.neighbour_weight * neighbour_loss(features, self.bank, index)
        )


class CPGA(SourceFreeMethod):
    """Generated class prototypes, to which the target's features are aligned."""

    name = "cpga"
    options = Options
    client = CPGAClient
    presets = {**SourceFreeMethod.presets, "cpu/demo": {"generator-steps": 50}}
