"""KD3A's knowledge vote and the loss on its pseudo-labels, which FDAC uses too."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fedshift.common.method import to_device


class Vote(NamedTuple):
    labels: Tensor
    mask: Tensor  # true where at least one source passed the gate
    score: Tensor  # the summed probability behind the label


def knowledge_vote(probabilities: Tensor, gate: float) -> Vote:
    """Vote among (sources, batch, classes) probabilities. If no source passes the gate, all vote, but masked."""
    confidence, choice = probabilities.max(2)
    passed = confidence > gate
    mask = passed.any(0)
    ballots = F.one_hot(choice, probabilities.shape[2]) * (confidence * (passed | ~mask))[..., None]
    score, labels = ballots.sum(0).max(1)
    return Vote(labels, mask, score)


class Mix(NamedTuple):
    """Mixup of each image with a partner from its batch. `share` is the image's own part."""

    share: Tensor
    partner: Tensor

    @classmethod
    def draw(cls, x: Tensor, concentration: float, per_image: bool) -> "Mix":
        share = torch.distributions.Beta(concentration, concentration).sample((len(x) if per_image else 1,))
        drawn = share.expand(len(x)).contiguous(), torch.randperm(len(x))
        return cls(*(to_device(tensor, x.device) for tensor in drawn))

    def __call__(self, values: Tensor) -> Tensor:
        share = self.share.view(-1, *[1] * (values.ndim - 1))
        return values * share + values[self.partner] * (1 - share)

    def dominant(self, labels: Tensor) -> Tensor:
        return torch.where(self.share >= 0.5, labels, labels[self.partner])


def vote_loss(logits: Tensor, vote: Vote, mix: Mix | None = None) -> Tensor:
    """The batch mean of mask × cross-entropy. A mixed image has mixed labels and its own mask."""
    targets = F.one_hot(vote.labels, logits.shape[1]).to(logits.dtype)
    return (F.cross_entropy(logits, targets if mix is None else mix(targets), reduction="none") * vote.mask).mean()
