"""FedTune under differential privacy: private gradient descent, and then noisy sums. See docs/guides/privacy.md.

The server chooses the weights, so whatever depends on them is computed for each image alone, and then bounded.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fedshift.common.method import (
    PrivateDescent,
    Replies,
    Stage,
    Statistics,
    Tensors,
    Update,
    clipped_gradients,
    gradient_sum,
)
from fedshift.strategies.closed_form.noisy_sums import for_release, from_release
from fedshift.strategies.tuned.blending import LOSSES_SHAPE, clearly_best
from fedshift.strategies.tuned.client import TuningClient
from fedshift.strategies.tuned.server import CHECK, SUM_LEARNT, UPLOAD, TuningServer, under

_LONGEST = 14  # length of an image's losses that counts in full. That is about one nat for each value.


class PrivateTuningClient(TuningClient):
    def train(self) -> Update:
        gradients = clipped_gradients(self.model.learner, self.training_images(), self.setup, self.received)
        return self.reply(gradients=gradients)

    def upload(self) -> Update:
        return self.reply(statistics=for_release(super().upload().records["statistics"]))

    def sum_learnt(self) -> Update:
        return self.reply(expert=for_release(super().sum_learnt().records["expert"]))

    def learnt_features(self, x: Tensor) -> Tensor:
        """A row has a length of one, or counts as zero."""
        rows = torch.cat([TuningClient.learnt_features(self, image) for image in x.split(1)])
        return rows.masked_fill(~rows.isfinite().all(1, keepdim=True), 0)

    @torch.no_grad()
    def check(self) -> Update:
        images = self.held_out_images()
        assert images.shares is not None
        total = torch.zeros(LOSSES_SHAPE, dtype=torch.float64, device=self.device)
        losses_of = self.loss_by_blend()
        for batch in images.in_order(1):
            losses = losses_of(batch)[0]
            bounded = torch.where(losses.norm().isfinite(), losses / losses.norm().clamp(min=_LONGEST), 0)
            total += float(images.shares[batch.index]) * bounded
        return self.reply(losses={"by blend": total})


class PrivateTuningServer(TuningServer):
    """Most of the budget goes to the frozen features, since the model falls back on them."""

    declared_stages = (
        Stage(
            "train",
            "sampled-arrivals",
            returns={"gradients": gradient_sum(lambda model: model.learner)},
            budget=0.2,
            every_round=True,
        ),
        replace(UPLOAD, budget=0.6),
        replace(SUM_LEARNT, budget=0.15),
        replace(CHECK, budget=0.05),
    )

    @property
    def descent(self) -> PrivateDescent:
        return PrivateDescent(self.model.learner, self.setup, self.state)

    def begin_task(self) -> None:
        self.descent.restart()

    def broadcast(self) -> dict[str, Tensors]:
        return self.descent.broadcast() if self.turn.stage == "train" else super().broadcast()

    def trained(self, replies: Replies) -> Tensors:
        stepped = self.descent.step(self.learner_weights, replies.totals["gradients"], replies.noise, self.turn.round)
        return under("learner", stepped)

    def statistics_in(self, record: Tensors, noise: float) -> tuple[list[Statistics], float | None]:
        statistics, ridge = from_release(record, noise)
        return [statistics], ridge

    def by_domain(self, whole: Statistics, sums: Tensor, counts: Tensor) -> Statistics:
        """Noise could leave a negative spread within the domains, so the spread of all the images stands in for it."""
        return Statistics(whole.scatter + (sums / counts) @ sums.T, sums, counts)

    def choose_blend(self, losses: Tensor, noise: float) -> Tensor:
        return clearly_best(losses, noise)
