"""The client half of a method."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from fedshift.common.method.context import Model, Options, Setup, Turn
from fedshift.common.method.logbook import Logbook
from fedshift.common.method.optimizers import build_optimizer, keep_moments, restore_moments
from fedshift.common.method.traffic import Update
from fedshift.common.method.weights import frozen_copy
from fedshift.common.protocol.records import WEIGHTS, Tensors
from fedshift.common.training.devices import mixed_precision
from fedshift.common.training.images import Batch, Images

_SAMPLE = 2048  # images
_LIFT = 0.5  # as in DebiasPL (Wang et al., CVPR 2022)
_MEMORY = 0.8


def _log_of(shares: Tensor) -> Tensor:
    return shares.clamp(min=1e-6).log()


@dataclass(kw_only=True, eq=False, repr=False)
class Client(Generic[Options, Model]):
    """Cross-entropy training on a client's images.

    An instance serves one message. The global random generators are seeded for it, `model` holds the weights
    that the server sent, and every tensor is on `device`. Only `state` is kept from one message to the next.
    """

    setup: Setup[Options]
    turn: Turn
    name: str
    device: torch.device
    model: Model  # what the method's `build_model` returned
    data: Images
    held: tuple[int, ...]  # the domains in `data`, as ascending indices into `settings.domains`
    received: dict[str, Tensors]
    state: dict[str, Tensors]
    options: Options = field(init=False)
    losses: list[Tensor] = field(init=False, default_factory=list)

    logbook: Logbook = field(init=False, default_factory=Logbook)

    def __post_init__(self) -> None:
        self.settings, self.options = self.setup.settings, self.setup.options

    def train(self) -> Update:
        self.fit(self.loss)
        return self.update()

    def log(self, **values: float | Tensor) -> None:
        """Each name's mean over this message, and then over the clients, goes into metrics.jsonl."""
        self.logbook.add(values)

    def before_step(self) -> None:
        """Called in `fit` between the backward pass, with its clipping, and the step. It may change the gradients."""

    def loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.model(batch.x), batch.y)

    def batches(
        self, images: Images | None = None, epochs: int | None = None, size: int | None = None
    ) -> Iterator[Batch]:
        """Training batches, by default from `data`, for `local-epochs`, of `batch-size`."""
        return (self.data if images is None else images).shuffled(
            size or self.settings.batch_size, epochs or self.settings.local_epochs, self.settings.steps_per_epoch
        )

    def optimizer(self, *modules: nn.Module, backbone_lr_scale: float | None = None, **changes: Any) -> Optimizer:
        """A fresh optimiser for `modules`, by default the model, as the settings say. `changes` are SGD's arguments."""
        return build_optimizer(modules or [self.model], self.settings, self.turn.round, backbone_lr_scale, **changes)

    def fit(
        self,
        loss: Callable[[Batch], Tensor],
        optimizer: Optimizer | None = None,
        batches: Iterable[Batch] | None = None,
    ) -> None:
        """Take one step on `loss` per batch. To act between steps, pass a generator that wraps the batches."""
        optimizer = optimizer or self.optimizer()
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        autocast = mixed_precision(self.device, self.settings.precision)
        self.model.train()
        for batch in self.batches() if batches is None else batches:
            with autocast:
                value = loss(batch)
            optimizer.zero_grad()
            value.backward()
            if self.settings.clip_norm:
                nn.utils.clip_grad_norm_(parameters, self.settings.clip_norm)
            self.before_step()
            optimizer.step()
            self.losses.append(value.detach())

    def update(self, **records: Tensors) -> Update:
        """A reply with the model's weights, if the stage returns them, and with the other records that it returns."""
        return Update(self.name, len(self.data), {WEIGHTS: self.model.state_dict(), **records})


class AdaptationClient(Client[Options, Model]):
    """Sources run `train`. The target, whose `data` has no labels, runs `adapt`, which minimises `target_loss`."""

    teachers: dict[str, Model]  # this round's source models, frozen, by the source's name

    _teacher_shares: Tensor | None = None

    def batches(
        self, images: Images | None = None, epochs: int | None = None, size: int | None = None
    ) -> Iterator[Batch]:
        images = self.data if images is None else images
        if self.settings.even_target and images.labels is None:
            images = images.drawn_evenly(self._pseudo_labels(images))
        return super().batches(images, epochs, size)

    def _pseudo_labels(self, images: Images) -> Tensor:
        """The model's own, with a lift for the classes that it seldom gives. A short epoch needs only a sample."""
        chosen = torch.randperm(len(images))[: _SAMPLE if self.settings.steps_per_epoch else None]
        logits = images.subset(chosen).outputs(self.model).cpu()
        labels = torch.full((len(images),), -1)
        labels[chosen] = (logits - _LIFT * _log_of(logits.softmax(1).mean(0))).argmax(1)
        return labels

    def debiased(self, logits: Tensor) -> Tensor:
        """The teachers' (teachers, batch, classes) logits, for pseudo-labels.

        With `even-target`, each teacher's are less the log of the running share that it gives each class.
        """
        if not self.settings.even_target:
            return logits
        shares = logits.detach().float().softmax(2).mean(1, keepdim=True)
        earlier = torch.full_like(shares, 1 / shares.shape[2]) if self._teacher_shares is None else self._teacher_shares
        self._teacher_shares = earlier.lerp(shares, 1 - _MEMORY)
        return logits - _log_of(self._teacher_shares)

    def adapt(self) -> Update:
        self.teachers = {
            name.removeprefix("source/"): frozen_copy(self.model, self.model.state_dict() | weights)
            for name, weights in sorted(self.received.items())
            if name.startswith("source/")
        }
        self.fit_target(self.target_loss)
        return self.update()

    def target_loss(self, batch: Batch) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define target_loss or adapt")

    def target_optimizer(self, *modules: nn.Module, decay: float = 1.0) -> Optimizer:
        """A fresh optimiser with the `target-` settings, whose rates are multiplied by `decay`."""
        return self.optimizer(
            *modules,
            lr=self.settings.target_lr * decay,
            backbone_lr_scale=self.settings.target_backbone_lr_scale,
            weight_decay=self.settings.target_weight_decay,
            nesterov=True,
        )

    def fit_target(self, loss: Callable[[Batch], Tensor]) -> None:
        """Train with the target's optimiser. Its rate decays slowly, and its momentum outlasts the round."""
        optimizer = self.target_optimizer(decay=(1 + 0.001 * (self.turn.round - 1)) ** -0.75)
        restore_moments(optimizer, self.model, self.state)
        self.fit(loss, optimizer)
        keep_moments(optimizer, self.model, self.state)
