"""FedTune's server half: it averages the learner, and at the end of a task solves the heads and the router."""

import torch
from torch import Tensor

from fedshift.common.method import (
    Head,
    Replies,
    Sent,
    Server,
    Stage,
    Statistics,
    Tensors,
    Update,
    UserError,
    folds_in,
    gaussian_head,
    ridge_for,
    select,
    total,
)
from fedshift.strategies.closed_form.halves import REVEALS
from fedshift.strategies.closed_form.noisy_sums import clearly_present
from fedshift.strategies.closed_form.solver import as_weights, solve_head
from fedshift.strategies.closed_form.sums import (
    accumulate,
    accumulated,
    carried_over,
    empty_record,
    miscounted,
    sent_statistics,
    summary_of,
)
from fedshift.strategies.tuned.blending import FROZEN_ONLY, LOSSES_SHAPE, image_weights, likeliest
from fedshift.strategies.tuned.client import changing_weights, part_count
from fedshift.strategies.tuned.network import Options, TunedNet

# A pretrained learner fits its training images closely, so their scatter is no guide to that of new ones.
_SHRINKAGE = 100  # of its Gaussian head, in mean eigenvalues. Chosen on validation images.
_ROUTER_SCALE = 0.3  # It softens the router, which is too sure of itself. Chosen on validation images.


def _frozen_shapes(server: "TuningServer", client: str) -> Tensors:
    parts = [count] if (count := part_count(server.setup)) > 1 else []
    return empty_record(server.model.head, parts, parts)


LEARNER = Sent(
    "the weights of the backbone's copy that it has trained",
    reduce="mean",
    like=lambda server, client: changing_weights(server.model.learner),
)
STATISTICS = sent_statistics(REVEALS, _frozen_shapes)
EXPERT = sent_statistics(
    "such sums of the trained features", lambda server, client: empty_record(server.model.expert(0).head)
)
LOSSES = Sent(
    "the summed loss of its held-out images, for each way of blending the two heads",
    reduce="sum",
    like=lambda server, client: {"by blend": torch.empty(LOSSES_SHAPE, dtype=torch.float64)},
    sensitivity=1.0,
)

UPLOAD = Stage("upload", "arrivals", send_weights=False, attempts=3, returns={"statistics": STATISTICS})
SUM_LEARNT = Stage("sum_learnt", "arrivals", attempts=3, returns={"expert": EXPERT})
CHECK = Stage("check", "arrivals", attempts=3, returns={"losses": LOSSES})


class TuningServer(Server[Options, TunedNet]):
    """`state` has the sums of the frozen features, and those of each domain as a whole. No expert's sums are kept."""

    declared_stages = (Stage("train", "sampled-arrivals", returns={"learner": LEARNER}), UPLOAD, SUM_LEARNT, CHECK)
    shares_summary = True

    _for_the_check: Tensors | None = None

    @property
    def balanced(self) -> bool:
        return self.settings.class_weight == "balanced"

    def stages(self) -> list[Stage]:
        if self.turn.round < self.rounds:
            return [self.declared_stages[0]]
        return [stage for stage in self.declared_stages if stage.name != "check" or self.options.blend == "auto"]

    def broadcast(self) -> dict[str, Tensors]:
        return {"check": self._for_the_check} if self.turn.stage == "check" and self._for_the_check else {}

    def implausible(self, update: Update) -> str | None:
        if "expert" in update.records and not 0 <= update.records["expert"]["counts"].sum() <= update.examples:
            return "its class counts are not those of its images"
        return miscounted(update.records.get("statistics"), update.examples)

    def finish_stage(self, replies: Replies) -> Tensors:
        finish = {
            "train": self.trained,
            "upload": self.frozen_head,
            "sum_learnt": self.new_expert,
            "check": self.checked,
        }
        return self.weights | finish[self.turn.stage](replies)

    def trained(self, replies: Replies) -> Tensors:
        return under("learner", replies.totals["learner"])

    def frozen_head(self, replies: Replies) -> Tensors:
        """It is solved from all domains' sums, as `fedridge`'s is. The check gets one without the held-out images."""
        new, _ = self.statistics_in(replies.totals["statistics"], replies.noise)
        accumulate(self.state, replies.totals["statistics"], replies.noise)
        parts, ridge = accumulated(self.state)
        head, chosen_ridge = self._solved(parts, ridge)

        unflattered = head if len(parts) == 1 else self._solved([*parts[:-1], parts[-1] - new[-1]], chosen_ridge)[0]
        domain = total(new)
        self._for_the_check = {
            "weight": unflattered.weight.contiguous(),
            "bias": unflattered.bias,
            "class weights": image_weights(domain.counts, self.balanced),
        }
        self.state[f"domain/{self.turn.task}"] = {"sum": domain.sums.sum(1), "count": domain.counts.sum()}
        return as_weights(head, chosen_ridge) | self._router(total(parts))

    def new_expert(self, replies: Replies) -> Tensors:
        """A domain with fewer than two classes to train on gets none."""
        knows = clearly_present(replies.totals["expert"], replies.noise)
        if knows.sum() < 2:
            return {}
        (statistics,), ridge = self.statistics_in(replies.totals["expert"], replies.noise)
        if self.balanced and not self.model.reader.by_stage:
            ridge = max(ridge or 0, ridge_for(statistics, _SHRINKAGE))
        expert = as_weights(*solve_head([statistics], self.balanced, ridge)) | {"knows": knows}
        del expert["ridge"]
        expert |= select(self.learner_weights, "trunk.")
        if (share := self.options.blend) != "auto":
            expert["blend"] = torch.tensor([1 - share, share])
        return under(f"experts.{self.turn.task}", expert)

    def checked(self, replies: Replies) -> Tensors:
        has_an_expert = self.weights[f"experts.{self.turn.task}.knows"].any()
        blend = self.choose_blend(replies.totals["losses"]["by blend"], replies.noise) if has_an_expert else FROZEN_ONLY
        self.log(frozen_weight=blend[0], expert_weight=blend[1])
        return {f"experts.{self.turn.task}.blend": blend}

    def choose_blend(self, losses: Tensor, noise: float) -> Tensor:
        return likeliest(losses)

    def statistics_in(self, record: Tensors, noise: float) -> tuple[list[Statistics], float | None]:
        """By part, and with the λ that their noise calls for."""
        return folds_in(record), None

    def by_domain(self, whole: Statistics, sums: Tensor, counts: Tensor) -> Statistics:
        """The `whole` sums, with the domains in the place of the classes."""
        return Statistics(whole.gram, sums, counts)

    @property
    def learner_weights(self) -> Tensors:
        return {name: self.weights[f"learner.{name}"] for name in self.model.learner.state_dict()}

    def summary_of_features(self) -> Tensors | None:
        return summary_of(self.state, self.weights["ridge"])

    def inherit(self, weights: Tensors, state: dict[str, Tensors]) -> None:
        """The new domains' experts begin unused."""
        sums = carried_over(state, self.settings.earlier_classes, self.setup.classes)
        for record in sums.values():
            if record["gram"].shape != _frozen_shapes(self, "")["gram"].shape:
                raise UserError("The run in --init-from has sums of other features. Keep its settings.")
        super().inherit(self.weights | weights, state | sums)

    def _solved(self, parts: list[Statistics], ridge: float | None) -> tuple[Head, float]:
        return solve_head(parts if self.balanced else [total(parts)], self.balanced, ridge)

    def _router(self, whole: Statistics) -> Tensors:
        """A Gaussian head whose classes are the domains, with their sizes as its prior."""
        tasks = [task for task in range(self.turn.task + 1) if f"domain/{task}" in self.state]
        domains = [self.state[f"domain/{task}"] for task in tasks]
        sums = torch.stack([domain["sum"] for domain in domains], dim=1)
        counts = torch.stack([domain["count"] for domain in domains])
        statistics = self.by_domain(whole, sums, counts)
        head = gaussian_head(statistics, ridge_for(statistics, 1))
        weights = {}
        for task, weight, bias in zip(tasks, head.weight, head.bias + counts.log(), strict=True):
            weights[f"experts.{task}.route.weight"] = _ROUTER_SCALE * weight[None].float()
            weights[f"experts.{task}.route.bias"] = _ROUTER_SCALE * bias[None].float()
        return weights


def under(module: str, weights: Tensors) -> Tensors:
    return {f"{module}.{name}": tensor for name, tensor in weights.items()}
