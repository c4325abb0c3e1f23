"""FedDualPrompt: a general prefix for all tasks, and an expert prefix for each.

Wang et al., "DualPrompt: Complementary Prompting for Rehearsal-free Continual Learning", ECCV 2022.
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.method import (
    Batch,
    Client,
    IncrementalMethod,
    Limit,
    MethodOptions,
    Server,
    Setup,
    TokenNet,
    Trunk,
)
from fedshift.strategies.incremental.fedl2p import key_similarity, new_keys, uniform
from fedshift.strategies.incremental.task_table import TaskTable, open_task


class Options(MethodOptions):
    pool: bool = True
    prompt_length: Annotated[int, Limit(1000)] = Field(5, ge=1)
    key_weight: float = Field(1.0, ge=0)


class Network(TokenNet):
    """A prefix row holds a key and a value for the attention block. Without the pool, one expert serves all."""

    def __init__(self, trunk: Trunk, setup: Setup) -> None:
        super().__init__(trunk, setup.settings.token_width, len(setup.classes))
        options: Options = setup.options
        tasks = len(setup.settings.domains) if options.pool else 1
        self.general = nn.Parameter(uniform(options.prompt_length, 2 * self.width))
        self.experts = TaskTable(uniform(tasks, options.prompt_length, 2 * self.width))
        self.keys = new_keys(tasks, self.width) if options.pool else None
        self.task_axes = {"keys": 0} if options.pool else {}

    def prompted(self, x: Tensor, task: int | None) -> tuple[Tensor, Tensor]:
        """The logits and the mean cosine to the key. With no `task`, each image takes the nearest seen key."""
        tokens = self.embed(x)
        chosen = torch.zeros(x.shape[0], dtype=torch.long, device=x.device)
        match = tokens.new_zeros(())
        if self.keys is not None:
            unseen = torch.arange(len(self.keys), device=x.device) > self.experts.newest
            similarity = key_similarity(tokens, self.keys)
            chosen = similarity.masked_fill(unseen, -torch.inf).argmax(1) if task is None else chosen + task
            match = similarity.gather(1, chosen[:, None]).mean()
        prefix = torch.cat([self.general.expand(x.shape[0], -1, -1), self.experts.rows.index_select(0, chosen)], dim=1)
        return self.classify(tokens, prefix=prefix), match

    def forward(self, x: Tensor) -> Tensor:
        return self.prompted(x, None)[0]


class DualPromptClient(Client):
    def loss(self, batch: Batch) -> Tensor:
        logits, match = self.model.prompted(batch.x, self.held[-1])
        return F.cross_entropy(logits, batch.y) - self.options.key_weight * match


class DualPromptServer(Server):
    def begin_task(self) -> None:
        if self.options.pool:
            open_task(self.weights, "experts", self.turn.task)


class FedDualPrompt(IncrementalMethod):
    """A general attention prefix, and an expert one per task."""

    name = "feddualprompt"
    mixed_precision = True
    options = Options
    server = DualPromptServer
    client = DualPromptClient

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        return Network(trunk, setup)
