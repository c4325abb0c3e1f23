"""The replies to a stage under secure aggregation: only their totals can be checked."""

import torch
from flwr.app import Message, MetricRecord

from fedshift.common.config.settings import Settings
from fedshift.common.errors import RunError
from fedshift.common.method import Replies, Update
from fedshift.common.privacy.protocol import NUMBERS
from fedshift.common.privacy.rules import shares_noise, threshold_for
from fedshift.common.protocol.records import WEIGHTS, Tensors
from fedshift.server_app.aggregation.aggregator import Aggregator
from fedshift.server_app.messaging.collect import collect
from fedshift.server_app.messaging.exchange import Exchange
from fedshift.server_app.messaging.requests import ClientRequest, Requester


def _large_enough(images: dict[str, int], settings: Settings) -> int:
    return sum(count >= settings.min_shard for count in images.values())


class MaskedAggregator(Aggregator):
    def ask(self, requester: Requester, request: ClientRequest) -> Exchange:
        expected = self._server.expected(min(self._images))
        summed = [name for name, sent in self._returns.items() if sent.reduce != "gather"]
        self._like = {name: template for name in summed if (template := expected.get(name))}
        fixed = self._server.fixed_weights
        self._whole = self._like.get(WEIGHTS, {})
        if self._whole:
            self._like[WEIGHTS] = {name: tensor for name, tensor in self._whole.items() if name not in fixed.values}
        self._gathered: dict[str, Update] = {}
        numbers = {"examples": torch.tensor(0), "loss": torch.tensor(0.0), "losses": torch.tensor(0)}
        outcome = collect(requester, request, self._like | {NUMBERS: numbers}, self._threshold)
        if outcome.sums is None:
            raise RunError(
                f"Round {requester.number} has too few usable replies to '{self._stage.name}': a masked sum needs "
                f"{self._threshold} to stay to its end.\n{outcome.exchange.explain()}"
            )
        self._sums = outcome.sums
        self._clients = list(outcome.exchange.replies)
        return outcome.exchange

    @property
    def _sharers(self) -> int:
        return self._threshold if shares_noise(self._settings) else 1

    @property
    def _threshold(self) -> int:
        """It follows from the roster alone, so that a retry shares the noise as the first attempt did."""
        return threshold_for(_large_enough(self._images, self._settings), self._settings.min_group)

    def _expected(self, client: str) -> dict[str, Tensors | None]:
        return {name: template for name, template in self._server.expected(client).items() if name not in self._like}

    def _implausible(self, update: Update) -> str | None:
        """A method's checks are for whole replies, so they wait for the total."""
        return None

    def _keep(self, client: str, update: Update | None) -> None:
        if update:
            self._gathered[client] = update

    def _reduced(self, replies: list[Message]) -> tuple[Replies, MetricRecord | None]:
        numbers = self._sums[NUMBERS]
        updates = [self._gathered[client] for client in self._clients]
        examples = int(numbers["examples"])
        if examples < len(updates):
            raise RunError(f"The masked sum of '{self._stage.name}' counts too few images.")
        totals = {name: self._total(name, examples) for name in self._like}
        if self._whole:
            totals[WEIGHTS] = self._server.fixed_weights.put_back(totals[WEIGHTS], self._whole)
        # Without records of their own, all clients would be checked on the same totals.
        distinct = updates if any(update.records for update in updates) else updates[:1]
        for update in distinct:
            if problem := super()._implausible(Update(update.client, examples, update.records | totals)):
                raise RunError(f"The masked sum of '{self._stage.name}' cannot be used: {problem}.")
        losses = int(numbers["losses"])
        return Replies(totals, updates), MetricRecord({"loss": float(numbers["loss"]) / losses}) if losses else None

    def _total(self, name: str, examples: int) -> Tensors:
        """A maximum cannot be masked, so in a mean whole numbers are averaged too, and rounded up."""
        reduction = self._returns[name].reduce
        like = self._like[name]
        sums = self._sums[name]
        if reduction == "sum":
            return {key: t.to(like[key].dtype) if t.is_floating_point() else t for key, t in sums.items()}
        divisor = examples if reduction == "mean" else len(self._clients)
        means = {key: t / divisor if t.is_floating_point() else -(-t // divisor) for key, t in sums.items()}
        return {key: mean.to(like[key].dtype) for key, mean in means.items()}
