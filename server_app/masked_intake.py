"""The replies to a stage under secure aggregation: only their totals can be checked."""

import torch
from flwr.app import Message, MetricRecord

from fedshift.common.config.settings import Settings
from fedshift.common.errors import RunError, UserError
from fedshift.common.method import Replies, Server, Stage, Turn, Update
from fedshift.common.method.server import returns_of
from fedshift.common.privacy.protocol import NUMBERS
from fedshift.common.privacy.rules import LARGEST_GROUP, is_protected, masks_scores, threshold_for
from fedshift.common.wire import Tensors
from fedshift.server_app.asking import Asker, Question
from fedshift.server_app.exchange import Exchange
from fedshift.server_app.intake import Intake
from fedshift.server_app.schedule import Schedule
from fedshift.server_app.secure_sum import secure_sum


def is_masked(settings: Settings, server: Server, stage: Stage) -> bool:
    has_sums = any(sent.reduce != "gather" for sent in returns_of(type(server), stage.name).values())
    return settings.secure_aggregation and is_protected(stage) and has_sums


def check_groups(schedule: Schedule, server: Server) -> None:
    """Before any training: a sum over one client is that client's own."""
    settings = schedule.settings
    for task in range(len(settings.earlier_domains), len(schedule.tasks)):
        stages = [stage for stage in server.declared_stages if is_masked(settings, server, stage)]
        groups = [schedule.recipients(stage, Turn(task)) for stage in stages]
        scorers = [name for name in schedule.scorers(task) if masks_scores(settings, name)]
        if (largest := max([len(scorers), *map(len, groups)])) > LARGEST_GROUP:
            raise UserError(f"A masked sum over {largest} clients is above the limit of {LARGEST_GROUP}.")
        for stage, group in zip(stages, groups, strict=True):
            if (count := _large_enough(group, settings)) < settings.min_group:
                raise UserError(
                    f"For '{schedule.tasks[task]}', the stage '{stage.name}' has {count} client(s) with enough images, "
                    f"but a masked sum needs min-group={settings.min_group}. If each domain is at one site, use "
                    "--scenario cross-silo."
                )


def _large_enough(images: dict[str, int], settings: Settings) -> int:
    return sum(count >= settings.min_shard for count in images.values())


class MaskedIntake(Intake):
    def ask(self, asker: Asker, question: Question) -> Exchange:
        expected = self._server.expected(min(self._images))
        summed = [name for name, sent in self._returns.items() if sent.reduce != "gather"]
        self._like = {name: template for name in summed if (template := expected.get(name))}
        self._gathered: dict[str, Update] = {}
        numbers = {"examples": torch.tensor(0), "loss": torch.tensor(0.0), "losses": torch.tensor(0)}
        attempts = max(question.attempts, asker.federation.attempts)
        outcome = secure_sum(asker, question, self._like | {NUMBERS: numbers}, self._sharers, attempts)
        if outcome.sums is None:
            raise RunError(
                f"Round {asker.number} has too few usable replies to '{self._stage.name}': a masked sum needs "
                f"{self._sharers} to stay to its end.\n{outcome.exchange.explain()}"
            )
        self._sums = outcome.sums
        self._clients = list(outcome.exchange.replies)
        return outcome.exchange

    @property
    def _sharers(self) -> int:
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
