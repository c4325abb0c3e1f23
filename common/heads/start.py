"""The sources' closed-form head as the start of an adaptation. See docs/guides/adapting.md."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from fedshift.common.heads.gaussian import Head, gaussian_head
from fedshift.common.heads.tuning import tune
from fedshift.common.protocol.records import Tensors
from fedshift.common.training.seeds import generator
from fedshift.common.training.statistics import Statistics, total

FOLDS = 3
_MOST_LEAD = 12  # of a class's logit over the others', at its own mean; chosen on the development targets


@dataclass(frozen=True)
class Start:
    """A head on unit-length features, and the sources' sums of those features."""

    head: Head
    sources: Statistics

    @classmethod
    def solved(cls, folds: Sequence[Statistics]) -> Self:
        tuning = tune(folds, gaussian_head, balanced=True)
        sources = total(folds)
        return cls(gaussian_head(sources, tuning.ridge).scaled(tuning.scale or 1), sources).softened()

    def softened(self) -> Self:
        """Sources whose classes lie far apart give a head that is surer than any target deserves."""
        is_present = self.sources.counts > 0
        logits = self.head(self.sources.class_means.T)[is_present][:, is_present]
        lead = float((logits.diagonal()[:, None] - logits).sum()) / max(logits.numel() - len(logits), 1)
        return replace(self, head=self.head.scaled(_MOST_LEAD / max(lead, _MOST_LEAD)))

    def as_record(self) -> Tensors:
        return self.sources.as_record() | {"weight": self.head.weight.contiguous(), "bias": self.head.bias}

    @classmethod
    def from_record(cls, record: Tensors) -> Self:
        record = {name: tensor.cpu() for name, tensor in record.items()}
        return cls(Head(record["weight"], record["bias"]), Statistics.from_record(record))

    def correction(self, target_mean: Tensor, shares: Tensor) -> Tensor:
        """What to add to the logits at a target with these class shares. The rest of its mean is its site's look."""
        present = shares * (self.sources.counts > 0)
        expected = self.sources.class_means @ present / present.sum()
        return self.head.weight @ (expected - target_mean)

    def corrected(self, correction: Tensor) -> Self:
        return replace(self, head=Head(self.head.weight, self.head.bias + correction))

    def through(self, width: int) -> tuple[Head, Head]:
        """The head as two layers, with that many values between them, each standardised on the sources' images.

        The first values span the head. The others are random directions, which the second layer ignores.
        """
        left, singular, spanning = torch.linalg.svd(self.head.weight, full_matrices=False)
        rank = min(width, len(singular))
        random = generator(0, "directions").standard_normal((width - rank, spanning.shape[1]))
        directions = torch.cat([spanning[:rank], torch.from_numpy(random)])
        variances = ((directions @ self.sources.scatter) * directions).sum(1) / self.sources.counts.sum()
        spreads = variances.clamp(min=1e-12).sqrt()
        first = Head(directions / spreads[:, None], -directions @ self.sources.mean / spreads)
        second = F.pad((left * singular)[:, :rank], (0, width - rank)) * spreads
        return first, Head(second, self.head(self.sources.mean))
