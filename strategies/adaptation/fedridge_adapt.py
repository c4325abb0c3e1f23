"""FedRidge for adaptation: the sources upload their statistics once, and the target refits on its own pseudo-labels.

The labels are smoothed as in Zhou et al., "Learning with Local and Global Consistency", NeurIPS 2003.
See docs/explanation/fedridge.md.
"""

import copy
import math

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.method import AdaptationMethod, Replies, Sent, Setup, Stage, Tensors, Trunk, Update, select
from fedshift.strategies.ridge import (
    DEMO,
    LOGIT_SCALE,
    PRETRAINED,
    PRIVATE,
    RANDOM,
    RidgeNet,
    RidgeOptions,
)
from fedshift.strategies.ridge_halves import STATISTICS, SummingServer, UploadingClient
from fedshift.strategies.ridge_solver import Statistics, solve

_PROPAGATION_STEPS = 15
_HEAD = Sent("the refitted head", like=lambda server, client: select(server.weights, "head.", "ridge"))


class Options(RidgeOptions):
    refits: int = Field(5, ge=1)
    alignment: float = Field(0.5, ge=0, le=1)
    neighbours: int = Field(10, ge=1)
    smoothing: float = Field(0.9, ge=0, lt=1)


def neighbour_graph(features: Tensor, count: int) -> Tensor:
    """D^-½ (A + Aᵀ) D^-½, sparse, where A links each image to its nearest by the cube of their centred cosine."""
    points, size = F.normalize(features - features.mean(0), dim=1).float(), len(features)
    weights, ends = [], []
    for start in range(0, size, 1024):
        similarity = points[start : start + 1024] @ points.T
        similarity.diagonal(start).fill_(-torch.inf)
        nearest = similarity.topk(min(count, size - 1), dim=1)
        weights.append(nearest.values.clamp(min=0).pow(3).flatten())
        ends.append(nearest.indices)
    targets = torch.cat(ends)
    pairs = torch.stack(
        [torch.arange(size, device=points.device).repeat_interleave(targets.shape[1]), targets.flatten()]
    )
    pairs, values = torch.cat([pairs, pairs.flip(0)], dim=1), torch.cat(weights * 2).double()
    scale = values.new_zeros(size).index_add_(0, pairs[0], values).clamp(min=1e-12).rsqrt()
    return torch.sparse_coo_tensor(
        pairs, values * scale[pairs].prod(0), (size, size), check_invariants=False
    ).coalesce()


def propagate(graph: Tensor, probabilities: Tensor, smoothing: float) -> Tensor:
    smoothed = probabilities
    for _ in range(_PROPAGATION_STEPS):
        smoothed = smoothing * torch.sparse.mm(graph, smoothed) + (1 - smoothing) * probabilities
    return smoothed / smoothed.sum(1, keepdim=True)


def confident_weights(probabilities: Tensor, share: float) -> Tensor:
    """Keep the most confident `share` of each predicted class. Every class weighs the same, and all weights sum to 1.

    So a rare class is heard, but no class is made to claim a given number of images.
    """
    confidence, labels = probabilities.max(1)
    weights = torch.zeros_like(confidence)
    for label in labels.unique():
        members = (labels == label).nonzero()[:, 0]
        kept = confidence[members].argsort(descending=True, stable=True)[: math.ceil(share * len(members))]
        weights[members[kept]] = 1 / len(kept)
    return weights / weights.sum()


def self_train(sources: Statistics, head: Tensors, features: Tensor, options: Options) -> Tensors:
    """Refit the sources' `head` on their statistics and a growing share of the target, which weighs as much."""
    count, graph = sources.counts.sum(), neighbour_graph(features, options.neighbours)
    # The gap between the means comes partly from the target's looks, and partly from its other mix of classes.
    shift = options.alignment * (features.mean(0) - sources.sums.sum(1) / count)
    aligned, ridge = features - shift, float(head["ridge"])
    for refit in range(1, options.refits + 1):
        scores = F.linear(aligned, head["head.weight"].double(), head["head.bias"].double())
        probabilities = propagate(graph, (LOGIT_SCALE * scores).softmax(1), options.smoothing)
        both = copy.deepcopy(sources)
        both.add(aligned, probabilities.argmax(1), count * confident_weights(probabilities, refit / options.refits))
        head = solve(both, ridge)
    return head | {"head.bias": head["head.bias"] - head["head.weight"] @ shift.float()}


class AdaptingClient(UploadingClient):
    def adapt(self) -> Update:
        features = self.data.outputs(self.model, self.model.features)
        sources = Statistics.weighted(self.received["statistics"])
        return Update(
            self.name, len(features), {"weights": self_train(sources, self.received["weights"], features, self.options)}
        )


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
