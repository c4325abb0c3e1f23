"""RefFiL: clients share the class means of generated prompts, and learn from the clustered prompts of all.

"Rehearsal-free Federated Domain-incremental Learning", arXiv:2405.13900v1. See docs/explanation/reffil.md.
"""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.method import (
    MEAN_WEIGHTS,
    Batch,
    Client,
    IncrementalMethod,
    Limit,
    MethodOptions,
    Replies,
    Sent,
    Server,
    Setup,
    Stage,
    Tensors,
    TokenNet,
    Trunk,
    Update,
)
from fedshift.strategies.incremental.finch import cluster_means, finch
from fedshift.strategies.incremental.task_table import TaskTable, open_task


class Options(MethodOptions):
    cdap: bool = True
    gpl: bool = True
    dpcl: bool = True
    prompt_length: Annotated[int, Limit(1000)] = Field(10, ge=1)
    tau: float = Field(0.9, gt=0)
    tau_min: float = Field(0.3, gt=0)
    gamma: float = Field(0.1, ge=0, le=1)
    beta: float = Field(0.05, ge=0, le=1)
    partition: Literal["first", "last"] = "first"


def temperature(task: int, options: Options) -> float:
    """Eq. 7, where `task` is the paper's t − 1."""
    return max(options.tau_min, options.tau * (1 - (options.gamma + task * options.beta)))


def dpcl_loss(u: Tensor, y: Tensor, bank: Tensor, bank_classes: Tensor, positives: int, tau: float) -> Tensor:
    """Eq. 6: pull each prompt towards the nearest representatives of its class, and away from all the rest."""
    similarity = F.normalize(u, dim=1) @ F.normalize(bank, dim=1).T / tau
    same = y[:, None] == bank_classes
    known = same.any(1)  # An image whose class is not in the bank has no positive, and is left out.
    candidates = similarity.masked_fill(~same & known[:, None], -torch.inf)
    nearest = candidates.topk(min(positives, len(bank)), dim=1).values
    return ((similarity.logsumexp(1) - nearest.logsumexp(1)) * known).sum() / known.sum().clamp(min=1)


def class_means(vectors: Tensor, y: Tensor, classes: int) -> Tensors:
    """Eq. 2 and Eq. 8: the mean of each class, and which classes have one."""
    members = F.one_hot(y, classes).T.to(vectors.dtype)
    counts = members.sum(1, keepdim=True)
    return {"means": members @ vectors / counts.clamp(min=1), "present": counts[:, 0] > 0}


class PromptGenerator(nn.Module):
    """CDAP, Eq. 1: from (batch, n + 1, width) tokens to (batch, length, width) prompts."""

    def __init__(self, tokens: int, width: int, length: int, tasks: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(tokens, 64), nn.GELU(), nn.Linear(64, length))
        self.ccda = nn.Linear(length, length)
        self.task_embeddings = TaskTable(torch.randn(tasks, 16))
        self.film = nn.Linear(16, 2 * width)

    def forward(self, tokens: Tensor, task: int | None) -> Tensor:
        z = self.mlp(self.norm(tokens).transpose(1, 2))
        z = z + F.gelu(self.ccda(z))
        scale, shift = self.film(self.task_embeddings(task)).chunk(2)
        return (1 + scale) * z.transpose(1, 2) + shift


class Network(TokenNet):
    def __init__(self, trunk: Trunk, setup: Setup) -> None:
        super().__init__(trunk, setup.settings.token_width, len(setup.classes))
        sizes = trunk.n_tokens + 1, self.width, setup.options.prompt_length, len(setup.settings.domains)
        self.generator = PromptGenerator(*sizes) if setup.options.cdap else None

    def prompts(self, tokens: Tensor, task: int | None = None) -> Tensor | None:
        return None if self.generator is None else self.generator(tokens, task)

    def forward(self, x: Tensor) -> Tensor:
        """A test image's domain is unknown, so it gets the newest task's embedding."""
        tokens = self.embed(x)
        return self.classify(tokens, self.prompts(tokens))


class RefFiLClient(Client[Options, Network]):
    def train(self) -> Update:
        classes = len(self.setup.classes)
        self.seen: list[tuple[Tensor, Tensor]] = []
        if bank := self.received.get("bank"):
            averaged = class_means(bank["prompts"], bank["classes"], classes)
            self.global_prompts = averaged["means"][averaged["present"]]
        self.fit(self.loss)
        if not (self.options.gpl or self.options.dpcl):
            return self.update()
        u, y = map(torch.cat, zip(*self.seen, strict=True))
        return self.update(lpg=class_means(u, y, classes))

    def loss(self, batch: Batch) -> Tensor:
        """Eq. 11. Every image gets the global prompts of all classes: choosing its own would leak its label."""
        tokens = self.model.embed(batch.x)
        prompts = self.model.prompts(tokens, self.held[-1])
        u = (tokens[:, 1:] if prompts is None else prompts).mean(1)
        if batch.epoch == self.settings.local_epochs - 1:
            self.seen.append((u.detach(), batch.y))

        loss = F.cross_entropy(self.model.classify(tokens, prompts), batch.y)
        bank = self.received.get("bank")
        if bank and self.options.gpl:
            loss = loss + F.cross_entropy(self.model.classify(tokens, self.global_prompts), batch.y)
        if bank and self.options.dpcl:
            loss = loss + self.contrast(u, batch.y, bank["prompts"], bank["classes"])
        return loss

    def contrast(self, u: Tensor, y: Tensor, prompts: Tensor, classes: Tensor) -> Tensor:
        in_between = len(self.held) > 1 and self.held[-1] == self.turn.task
        return dpcl_loss(u, y, prompts, classes, 2 if in_between else 1, temperature(self.turn.task, self.options))


def _like_class_means(server: Server, client: str) -> Tensors:
    means = torch.empty(len(server.setup.classes), server.settings.token_width)
    return {"means": means, "present": means[:, 0].bool()} if server.options.gpl or server.options.dpcl else {}


class RefFiLServer(Server[Options]):
    lpg = Sent("the mean prompt of each class, and which classes the client has", like=_like_class_means)
    declared_stages = (Stage("train", "sampled", returns=MEAN_WEIGHTS | {"lpg": lpg}),)

    def begin_task(self) -> None:
        if self.options.cdap:
            open_task(self.weights, "generator.task_embeddings", self.turn.task)

    def broadcast(self) -> dict[str, Tensors]:
        return self.state

    def finish_stage(self, replies: Replies) -> Tensors | None:
        if self.options.gpl or self.options.dpcl:
            groups = [update.records["lpg"] for update in replies.updates]
            prompts = [self.representatives(label, groups) for label in range(len(self.setup.classes))]
            classes = torch.repeat_interleave(torch.tensor([len(rows) for rows in prompts]))
            self.state["bank"] = {"prompts": torch.cat(prompts), "classes": classes}
        return super().finish_stage(replies)

    def representatives(self, label: int, groups: list[Tensors]) -> Tensor:
        """Eq. 4 and 5. A class that nobody uploaded keeps the representatives that it had."""
        if uploads := [group["means"][label] for group in groups if group["present"][label]]:
            points = torch.stack(uploads)
            return cluster_means(points, finch(points)[0 if self.options.partition == "first" else -1])
        bank = self.state.get("bank")
        return bank["prompts"][bank["classes"] == label] if bank else torch.empty(0, self.settings.token_width)


class RefFiL(IncrementalMethod):
    """Generated prompts, clustered across clients and shared."""

    name = "reffil"
    mixed_precision = True
    options = Options
    server = RefFiLServer
    client = RefFiLClient

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        return Network(trunk, setup)
