"""A small adaptation method: the target minimises its entropy, and rates each source by its confidence.

fedshift run --method examples/min_entropy.py:MinEntropy
"""

import torch
from pydantic import Field
from torch import Tensor

from fedshift.common.method import (
    OWN_WEIGHTS,
    AdaptationClient,
    AdaptationMethod,
    AdaptationServer,
    Batch,
    MethodOptions,
    Sent,
    Stage,
    Tensors,
    Update,
    average,
)


class Options(MethodOptions):
    entropy_weight: float = Field(0.1, ge=0)


def entropy(logits: Tensor) -> Tensor:
    return torch.distributions.Categorical(logits=logits).entropy().mean()


class EntropyClient(AdaptationClient):
    def target_loss(self, batch: Batch) -> Tensor:
        return self.options.entropy_weight * entropy(self.model(batch.x))

    def adapt(self) -> Update:
        super().adapt()
        sample = self.data.sample(128)
        return self.update(doubt={name: entropy(sample.outputs(model)) for name, model in self.teachers.items()})


class EntropyServer(AdaptationServer):
    doubt = Sent("each source model's mean entropy on the target's images")
    declared_stages = (
        Stage("train", "sources", returns=OWN_WEIGHTS),
        Stage("adapt", "target", returns=OWN_WEIGHTS | {"doubt": doubt}),
    )

    def merge(self, sources: list[Update], target: Update) -> Tensors:
        doubt = torch.stack([target.records["doubt"][source.client] for source in sources])
        shares = len(sources) * (-doubt).softmax(0)
        return average([update.weights for update in (*sources, target)], [*shares.tolist(), 1.0])


class MinEntropy(AdaptationMethod):
    """Entropy minimisation, with confident sources weighted up."""

    name = "min-entropy"
    options = Options
    server = EntropyServer
    client = EntropyClient
