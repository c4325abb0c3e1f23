"""FedTune's client half: it trains the learner, and then sends the sums from which the server solves the heads."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LinearLR

from fedshift.common.method import Batch, Client, Head, Images, Setup, Tensors, Update, mixed_precision, stacked
from fedshift.strategies.closed_form.sums import measure
from fedshift.strategies.tuned.blending import LOSSES_SHAPE, candidate_losses
from fedshift.strategies.tuned.network import Learner, Options, TunedNet

FOLDS = 5  # of the patients. The last is held out: no gradient step and no expert's head sees it.
_WARM_UP = 5  # steps


def part_count(setup: Setup) -> int:
    """In how many parts the frozen features are summed. Only a Gaussian head needs every fold for its tuning."""
    if setup.settings.epsilon:  # Each part would need noise of its own.
        return 1
    return FOLDS if setup.settings.class_weight == "balanced" else 2


def changing_weights(learner: Learner) -> Tensors:
    """Its parameters that train, and its buffers."""
    frozen = {name for name, p in learner.named_parameters(remove_duplicate=False) if not p.requires_grad}
    return {name: tensor for name, tensor in learner.state_dict().items() if name not in frozen}


def warming_up(optimizer: Optimizer, batches: Iterator[Batch]) -> Iterator[Batch]:
    """AdamW starts afresh in each round, and its first steps are at the full rate whatever the gradient's size."""
    steps = _WARM_UP if isinstance(optimizer, AdamW) else 1
    schedule = LinearLR(optimizer, start_factor=1 / steps, total_iters=steps - 1)
    for batch in batches:
        yield batch
        schedule.step()


class TuningClient(Client[Options, TunedNet]):
    def train(self) -> Update:
        learner = self.model.learner
        if len(images := self.training_images()):
            optimizer = self.optimizer(learner)
            batches = warming_up(optimizer, self.batches(images))
            self.fit(lambda batch: F.cross_entropy(learner(batch.x), batch.y), optimizer, batches)
        return self.reply(learner=changing_weights(learner))

    def upload(self) -> Update:
        """The sums of the frozen features. The first folds share a part if there are fewer parts than folds."""
        count = part_count(self.setup)
        parts = (self.data.folds(FOLDS) - (FOLDS - count)).clamp(min=0)
        return self.reply(statistics=stacked(measure(self.model.features, self.model.head, self.data, parts, count)))

    @torch.no_grad()
    def sum_learnt(self) -> Update:
        """The sums of the learner's features."""
        images = self.training_images()
        head = self.model.eval().expert(self.turn.task).head
        parts = torch.zeros(len(images), dtype=torch.int64)
        sums = measure(self.learnt_features, head, images, parts, 1)
        return self.reply(expert=stacked(sums))

    @torch.no_grad()
    def check(self) -> Update:
        """The held-out images' loss under each candidate blend."""
        total = torch.zeros(LOSSES_SHAPE, dtype=torch.float64, device=self.device)
        losses_of = self.loss_by_blend()
        for batch in self.held_out_images().in_order():
            total += losses_of(batch).sum(0)
        return self.reply(losses={"by blend": total})

    def loss_by_blend(self) -> Callable[[Batch], Tensor]:
        """From a batch to two rows of losses for each image, each weighed by its class."""
        expert = self.model.eval().expert(self.turn.task)
        sent, like = self.received["check"], self.model.head
        frozen_head = Head(sent["weight"].double().view_as(like.weight), sent["bias"].double().view_as(like.bias))
        class_weights = sent["class weights"].double().view(2, like.out_features).T

        def losses_of(batch: Batch) -> Tensor:
            frozen_logits = frozen_head(self.model.features(batch.x))
            losses = candidate_losses(frozen_logits, expert.logits(batch.x), batch.y, expert.knows)
            return class_weights[batch.y, :, None] * losses[:, None]

        return losses_of

    def training_images(self) -> Images:
        return self.data.subset((self.data.folds(FOLDS) < FOLDS - 1).nonzero()[:, 0])

    def held_out_images(self) -> Images:
        return self.data.for_validation((self.data.folds(FOLDS) == FOLDS - 1).nonzero()[:, 0])

    def learnt_features(self, x: Tensor) -> Tensor:
        with mixed_precision(self.device, self.settings.precision):
            return self.model.reader(self.model.learner.trunk, x)

    def reply(self, **records: Tensors) -> Update:
        return Update(self.name, len(self.data), records)
