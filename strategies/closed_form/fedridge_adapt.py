"""FedRidge for adaptation: the sources upload their statistics once, and the target refits on its own pseudo-labels.

See docs/explanation/fedridge.md.
"""

import copy
import math

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.method import (
    AdaptationMethod,
    Replies,
    Sent,
    Setup,
    Stage,
    Statistics,
    Tensors,
    Trunk,
    Update,
    UserError,
    select,
)
from fedshift.strategies.closed_form.graph import NeighbourGraph
from fedshift.strategies.closed_form.halves import STATISTICS, SummingServer, UploadingClient
from fedshift.strategies.closed_form.network import (
    DEMO,
    LOGIT_SCALE,
    PRETRAINED,
    PRIVATE,
    RANDOM,
    RidgeNet,
    RidgeOptions,
)
from fedshift.strategies.closed_form.shift import separation, site_offset, with_equal_classes
from fedshift.strategies.closed_form.solver import solve

_HEAD = Sent("the refitted head", like=lambda server, client: select(server.weights, "head.", "ridge"))

# These were chosen on the development targets.
_LEAST_SEPARATION = 0.05
_LEAST_AGREEMENT = 0.6
_SURE = 0.8  # An image keeps a label that it had with this probability at the start.


class Options(RidgeOptions):
    cautious: bool = True
    refits: int = Field(5, ge=1)
    alignment: float = Field(0.5, ge=0, le=1)
    neighbours: int = Field(10, ge=1)
    smoothing: float = Field(0.9, ge=0, lt=1)


def confident_weights(probabilities: Tensor, share: float, power: float = 0) -> Tensor:
    """Keep the most confident `share` of each predicted class. A class weighs as its size to this `power`.

    So a rare class is heard, but no class is made to claim a given number of images. All weights sum to 1.
    """
    confidence, labels = probabilities.max(1)
    weights = torch.zeros_like(confidence)
    for label in labels.unique():
        members = (labels == label).nonzero()[:, 0]
        kept = confidence[members].argsort(descending=True, stable=True)[: math.ceil(share * len(members))]
        weights[members[kept]] = len(members) ** power / len(kept)
    return weights / weights.sum()


def _scores(head: Tensors, features: Tensor) -> Tensor:
    return LOGIT_SCALE * F.linear(features, head["head.weight"].double(), head["head.bias"].double())


def _refit(sources: Statistics, ridge: float, features: Tensor, labels: Tensor, weights: Tensor) -> Tensors:
    """The target weighs as much as all the sources."""
    both = copy.deepcopy(sources)
    both.add(features, labels, sources.counts.sum() * weights)
    return solve(both, ridge)


def _taking_off(shift: Tensor, head: Tensors) -> Tensors:
    """From a head for shifted features to one for the features as they are."""
    return head | {"head.bias": head["head.bias"] - head["head.weight"] @ shift.float()}


def self_train(sources: Statistics, head: Tensors, features: Tensor, options: Options) -> Tensors:
    """Refit the sources' `head` on their statistics and a growing share of the target, come what may."""
    graph = NeighbourGraph(features, options.neighbours)
    ridge = float(head["ridge"])
    shift = options.alignment * (features.mean(0) - sources.mean)
    aligned = features - shift
    for refit in range(1, options.refits + 1):
        probabilities = graph.propagate(_scores(head, aligned).softmax(1), options.smoothing)
        weights = confident_weights(probabilities, refit / options.refits)
        head = _refit(sources, ridge, aligned, probabilities.argmax(1), weights)
    return _taking_off(shift, head)


def self_train_cautiously(sources: Statistics, head: Tensors, features: Tensor, options: Options) -> Tensors:
    """Assume nothing of the target's mix of classes, and trust neighbours only as far as they agree."""
    sources = with_equal_classes(sources)
    ridge = float(head["ridge"])
    head = solve(sources, ridge)
    offset = site_offset(sources, ridge, features.mean(0))
    if separation(sources) < _LEAST_SEPARATION:  # Classes that form no clusters cannot correct the rest of an offset.
        return _taking_off(offset, head)

    graph = NeighbourGraph(features, options.neighbours)
    shift = options.alignment * offset
    aligned = features - shift
    scores = _scores(head, aligned)
    start = scores.softmax(1)
    agreement = graph.agreement(scores)
    if agreement < _LEAST_AGREEMENT:
        return _taking_off(shift, head)

    is_sure = start.amax(1, keepdim=True) > _SURE
    for refit in range(1, options.refits + 1):
        smoothed = graph.propagate(_scores(head, aligned).softmax(1), min(agreement, 1) * options.smoothing)
        probabilities = torch.where(is_sure, start, smoothed)
        # At equal weights, the few images that are mistaken for a missing class would count as much as a real one.
        weights = confident_weights(probabilities, refit / options.refits, power=0.5)
        head = _refit(sources, ridge, aligned, probabilities.argmax(1), weights)
    return _taking_off(shift, head)


class AdaptingClient(UploadingClient):
    def adapt(self) -> Update:
        head = self._adapted(Statistics.weighted(self.received["statistics"]), self.received["weights"])
        return Update(self.name, len(self.data), {"weights": head})

    def adapt_alone(self) -> None:
        """It starts from the sources' own head, even if the model has been adapted before."""
        if not isinstance(self.model, RidgeNet):
            raise UserError("fedridge-adapt adapts only a closed-form model. Use --method shot.")
        if "summary" not in self.received:
            raise UserError(
                "This model comes without summary.safetensors. Ask for `fedshift export --folder --with-summary`."
            )
        sources = Statistics.weighted(self.received["summary"])
        head = self._adapted(sources, solve(sources, float(self.model.ridge)))
        self.model.load_state_dict(head, strict=False)

    def _adapted(self, sources: Statistics, head: Tensors) -> Tensors:
        train = self_train_cautiously if self.options.cautious else self_train
        return train(sources, head, self.data.outputs(self.model, self.model.features), self.options)


class AdaptingServer(SummingServer):
    """The first round ends with the sources' own head, so its score is the start that adaptation has to beat."""

    declared_stages = (
        Stage("upload", "sources", send_weights=False, attempts=3, returns=STATISTICS),
        Stage("adapt", "target", returns={"weights": _HEAD}),
    )

    @property
    def rounds(self) -> int:
        return 2

    def stages(self) -> list[Stage]:
        return [self.declared_stages[self.turn.round - 1]]

    def broadcast(self) -> dict[str, Tensors]:
        return {"statistics": self.state["statistics"]} if self.turn.round == 2 else {}

    def finish_stage(self, replies: Replies) -> Tensors | None:
        return super().finish_stage(replies) if self.turn.round == 1 else self.weights | replies.updates[0].weights


class FedRidgeAdapt(AdaptationMethod):
    """Ridge regression on the sources' summed statistics, then self-training at the target."""

    name = "fedridge-adapt"
    options = Options
    server = AdaptingServer
    client = AdaptingClient
    presets = {
        **{preset: RANDOM | {"backbone": "facebook/dinov2-small", "eval-every": 1} for preset in ("cpu", "paper")},
        **{f"{preset}/demo": DEMO for preset in ("cpu", "paper")},
        "pretrained": PRETRAINED,
        "private": PRIVATE,
    }

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        return RidgeNet(trunk, setup)

    def features_of(self, model: RidgeNet, x: Tensor) -> Tensor:
        return model.features(x)
