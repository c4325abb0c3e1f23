"""KD3A's consensus focus: what each source adds to the vote."""

import math
from itertools import combinations
from math import comb

import torch
from torch import Tensor
from torch.nn import functional as F

from fedshift.common.method import to_device
from fedshift.strategies.adaptation.vote import knowledge_vote

ORDERS = 64


def consensus_focus(probabilities: Tensor, gate: float, exact_up_to: int) -> Tensor:
    """Each source's Shapley value, where a group is worth the summed winning score of its unmasked votes."""
    values = _exact(probabilities, gate) if len(probabilities) <= exact_up_to else _sampled(probabilities, gate)
    return values.clamp(min=0)  # No source lowers a group's worth; only rounding can go below zero.


def _worth(probabilities: Tensor, gate: float) -> Tensor:
    vote = knowledge_vote(probabilities, gate)
    return (vote.score * vote.mask).sum()


def _exact(probabilities: Tensor, gate: float) -> Tensor:
    """It visits every group, so its cost doubles with each source."""
    count = len(probabilities)
    values = probabilities.new_zeros(count)
    for size in range(1, count + 1):
        for group in combinations(range(count), size):
            worth = _worth(probabilities[list(group)], gate) / count
            for source in range(count):
                if source in group:
                    values[source] += worth / comb(count - 1, size - 1)
                else:
                    values[source] -= worth / comb(count - 1, size)
    return values


def _sampled(probabilities: Tensor, gate: float) -> Tensor:
    """The mean of what a source adds to those before it, over rotations of random orders.

    With rotations, each source takes each place equally often.
    """
    count = len(probabilities)
    confidence, choice = probabilities.max(2)
    ballots = F.one_hot(choice, probabilities.shape[2]) * (confidence * (confidence > gate))[..., None]
    shuffles = [torch.randperm(count) for _ in range(math.ceil(ORDERS / count))]
    orders = [to_device(shuffle.roll(shift), ballots.device) for shuffle in shuffles for shift in range(count)]
    values = probabilities.new_zeros(count)
    for order in orders:
        worths = ballots[order].cumsum(0).amax(2).sum(1)  # of the first source, the first two, and so on
        values[order] += worths.diff(prepend=worths.new_zeros(1))
    return values / len(orders)
