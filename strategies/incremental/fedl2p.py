"""FedL2P: each image chooses prompts from a shared pool by their keys.

Wang et al., "Learning to Prompt for Continual Learning", CVPR 2022.
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.method import Batch, Client, IncrementalMethod, Limit, MethodOptions, Setup, TokenNet, Trunk


class Options(MethodOptions):
    pool: bool = True
    pool_size: Annotated[int, Limit(1000)] = Field(10, ge=1)
    selected: int = Field(4, ge=1)
    prompt_length: Annotated[int, Limit(1000)] = Field(5, ge=1)
    key_weight: float = Field(1.0, ge=0)


def uniform(*shape: int) -> Tensor:
    return torch.empty(shape).uniform_(-1, 1)


def new_keys(count: int, width: int) -> nn.Parameter:
    """Keys start at unit length: a cosine turns a long key too slowly for a short task."""
    return nn.Parameter(F.normalize(uniform(count, width), dim=1))


def key_similarity(tokens: Tensor, keys: Tensor) -> Tensor:
    """The cosine of each image's query to each key. With no pretrained network, the query is the mean patch."""
    return F.normalize(tokens[:, 1:].mean(1).detach(), dim=1) @ F.normalize(keys, dim=1).T


class Network(TokenNet):
    """Without the pool, one prompt as long as all the selected ones serves every image."""

    def __init__(self, trunk: Trunk, setup: Setup) -> None:
        super().__init__(trunk, setup.settings.token_width, len(setup.classes))
        options: Options = setup.options
        self.selected = min(options.selected, options.pool_size)
        count = options.pool_size if options.pool else self.selected
        self.prompts = nn.Parameter(uniform(count, options.prompt_length, self.width))
        self.keys = new_keys(count, self.width) if options.pool else None

    def prompted(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the batch mean of the summed cosines to the chosen keys. Each image chooses alone."""
        tokens = self.embed(x)
        prompts = self.prompts.flatten(0, 1)
        match = tokens.new_zeros(())
        if self.keys is not None:
            similarity, chosen = key_similarity(tokens, self.keys).topk(self.selected, dim=1)
            prompts = self.prompts.index_select(0, chosen.flatten()).view(x.shape[0], -1, self.width)
            match = similarity.sum(1).mean()
        return self.classify(tokens, prompts, rows=slice(1, 1 + prompts.shape[-2])), match

    def forward(self, x: Tensor) -> Tensor:
        return self.prompted(x)[0]


class L2PClient(Client):
    def loss(self, batch: Batch) -> Tensor:
        logits, match = self.model.prompted(batch.x)
        return F.cross_entropy(logits, batch.y) - self.options.key_weight * match


class FedL2P(IncrementalMethod):
    """Prompts chosen from a pool by learned keys."""

    name = "fedl2p"
    mixed_precision = True
    options = Options
    client = L2PClient

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        return Network(trunk, setup)
