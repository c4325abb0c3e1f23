"""One round: its stages, and scoring."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message

from fedshift.common.errors import RunError
from fedshift.common.method import Server, Stage
from fedshift.common.method.logbook import Logbook, mean_of_clients
from fedshift.common.method.server import can_withdraw, takes_whole_replies, weights_to_send
from fedshift.common.privacy.plan import MaskingPlan
from fedshift.common.privacy.rules import is_protected
from fedshift.common.protocol.records import LEFT_OUT
from fedshift.common.protocol.wire import pack
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.training.seeds import seeded
from fedshift.server_app.aggregation.aggregator import Aggregator, WholeReplyAggregator
from fedshift.server_app.aggregation.contributions import ContributionStore
from fedshift.server_app.aggregation.masked_aggregator import MaskedAggregator
from fedshift.server_app.evaluation.accuracy import score
from fedshift.server_app.messaging.exchange import Exchange
from fedshift.server_app.messaging.requests import ClientRequest, Requester
from fedshift.server_app.saving import Saver
from fedshift.server_app.schedule import Schedule


@dataclass
class Round:
    requester: Requester
    schedule: Schedule
    server: Server
    plan: MaskingPlan
    saver: Saver  # of the round before

    def play(self) -> dict[str, Any]:
        """Return the round's line of metrics.jsonl."""
        server = self.server
        turn = self.requester.turn
        settings = self.schedule.settings
        row: dict[str, Any] = {"round": self.requester.number, "task": turn.task + 1}
        row["domain"] = self.schedule.tasks[turn.task]
        server.turn = turn
        server.logbook = Logbook()
        with seeded(settings.seed, "server", turn.task, turn.round):
            if turn.round == 1:
                server.begin_task()
            row["stages"] = [self._train(stage, place) for place, stage in enumerate(server.stages())]
        if logged := server.logbook.means():
            row["logged"] = logged
        ends_task = turn.round == server.rounds
        every = settings.eval_every
        if (ends_task or (every and turn.round % every == 0)) and (
            found := score(self.requester, self.schedule, server)
        ):
            row |= found.as_json()
            if ends_task:
                self.requester.progress.scores.append(found.model_copy(update={"task": turn.task}))
        return row

    def _train(self, stage: Stage, place: int) -> dict[str, Any]:
        server = self.server
        requester = self.requester
        federation = self.requester.federation
        clients = self.schedule.recipients(stage, requester.turn)
        if clients.keys() & requester.progress.stored.keys():  # They will delete state that an older checkpoint needs.
            self.saver.wait()
        arrays = pack(weights_to_send(server)) if stage.send_weights else ArrayRecord()
        server.turn = replace(requester.turn, stage=stage.name)

        def write(nodes: dict[str, int], config: ConfigRecord) -> Iterable[Message]:
            server.recipients = nodes
            return server.configure_train(requester.number, arrays, config, federation.grid)

        def needed(so_far: Exchange) -> int:
            asked = len(clients) - len(so_far.withheld)
            if stage.needs == "none" or (
                requester.turn.task and not asked
            ):  # If all withhold, the model stays as it is.
                return 0
            return max(1, asked if self._needs_all(stage) else requester.quorum(asked))

        aggregator = self._kind_of_aggregator(stage)(server, stage, clients, federation, self._store(stage))
        order = {"stage": stage.name, "stage-number": place, "audience": stage.to, "clients": requester.turn.clients}
        exchange = aggregator.ask(
            requester, ClientRequest(clients, order, write, aggregator.take, needed, stage.attempts)
        )
        self._record(exchange, place)
        if len(exchange.replies) < needed(exchange):
            raise RunError(
                f"Round {requester.number} has too few usable replies to '{stage.name}'.\n{exchange.explain()}"
            )
        if exchange.dropped or exchange.withheld:
            federation.observer.warn(f"Round {requester.number} goes on without {exchange.explain()}")

        replies = list(exchange.replies.values())
        metrics = aggregator.finish(requester.number, replies, self.schedule.settings) if replies else None
        requester.progress.contributions += aggregator.contributions
        loss = metrics.get("loss") if metrics else None
        logged = mean_of_clients(reply.content["metrics"] for reply in replies)
        return {
            "name": stage.name,
            "clients": list(exchange.replies),
            "dropped": exchange.dropped,
            "withheld": exchange.withheld,
            "loss": loss if isinstance(loss, float) and math.isfinite(loss) else None,
            **({"logged": logged} if logged else {}),
        }

    def _kind_of_aggregator(self, stage: Stage) -> type[Aggregator]:
        if is_protected(stage) and self.plan.masks(stage.name, self.requester.turn.task):
            return MaskedAggregator
        return WholeReplyAggregator if takes_whole_replies(type(self.server)) else Aggregator

    def _needs_all(self, stage: Stage) -> bool:
        """A site that misses a stage that happens once is missing for good. Only a chosen `quorum` allows that."""
        happens_once = stage.to == "arrivals" or self.server.closed_form
        is_allowed = self.schedule.settings.allow_crashes or not self.requester.federation.has_real_sites
        return stage.needs == "all" or (happens_once and not is_allowed)

    def _store(self, stage: Stage) -> ContributionStore | None:
        settings, job = self.schedule.settings, self.requester.federation.job
        if not (settings.keep_contributions and can_withdraw(type(self.server)) and is_protected(stage)):
            return None
        domain = job.config.scenario.task_domains(settings).get(self.requester.turn.task)
        folder = RunFolder(job.out)
        own_file = folder.own_sums(self.requester.federation.run_name, self.requester.turn.task).name
        return ContributionStore(folder, settings, self.schedule.roster, domain, own_file)

    def _record(self, exchange: Exchange, place: int) -> None:
        progress, task = self.requester.progress, self.requester.turn.task
        progress.count(exchange)
        progress.withheld |= {f"{task}/{name}": count for name, count in exchange.withheld.items()}
        for client, reply in exchange.replies.items():
            if left_out := reply.content.metric_records["metrics"].get(LEFT_OUT):
                progress.withheld[f"{task}/{client}"] = cast(int, left_out)
                warning = f"{client} leaves out {left_out} image(s) of classes that have too few patients there."
                self.requester.federation.observer.warn(warning)
            said = reply.content["config"]
            progress.devices[client] = "".join(filter(str.isprintable, str(said.get("device"))))
            if said.get("stored"):
                progress.stored[client] = progress.earlier_rounds + self.requester.number, place
