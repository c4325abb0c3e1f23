"""One round: its stages, and scoring."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message

from fedshift.common.errors import RunError
from fedshift.common.method import Server, Stage
from fedshift.common.method.server import is_closed_form
from fedshift.common.privacy.plan import MaskingPlan
from fedshift.common.privacy.rules import is_protected
from fedshift.common.protocol.wire import LEFT_OUT, pack
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.training.seeds import seeded
from fedshift.server_app.aggregation.aggregator import Intake
from fedshift.server_app.aggregation.contributions import Keeper
from fedshift.server_app.aggregation.masked_aggregator import MaskedIntake
from fedshift.server_app.evaluation.accuracy import score
from fedshift.server_app.messaging.exchange import Exchange
from fedshift.server_app.messaging.requests import Asker, Question
from fedshift.server_app.saving import Saver
from fedshift.server_app.schedule import Schedule


@dataclass
class Round:
    asker: Asker
    schedule: Schedule
    server: Server
    plan: MaskingPlan
    saver: Saver  # of the round before

    def play(self) -> dict[str, Any]:
        """Return the round's line of metrics.jsonl."""
        server = self.server
        turn = self.asker.turn
        settings = self.schedule.settings
        row: dict[str, Any] = {"round": self.asker.number, "task": turn.task + 1}
        row["domain"] = self.schedule.tasks[turn.task]
        server.turn = turn
        with seeded(settings.seed, "server", turn.task, turn.round):
            if turn.round == 1:
                server.begin_task()
            row["stages"] = [self._train(stage, place) for place, stage in enumerate(server.stages())]
        ends_task = turn.round == server.rounds
        every = settings.eval_every
        if (ends_task or (every and turn.round % every == 0)) and (found := score(self.asker, self.schedule, server)):
            row |= found.as_json()
            if ends_task:
                self.asker.progress.scores.append(found.model_copy(update={"task": turn.task}))
        return row

    def _train(self, stage: Stage, place: int) -> dict[str, Any]:
        server = self.server
        asker = self.asker
        federation = self.asker.federation
        clients = self.schedule.recipients(stage, asker.turn)
        if clients.keys() & asker.progress.stored.keys():  # They will delete state that an older checkpoint needs.
            self.saver.wait()
        arrays = pack(server.weights) if stage.send_weights else ArrayRecord()
        server.turn = replace(asker.turn, stage=stage.name)

        def write(nodes: dict[str, int], config: ConfigRecord) -> Iterable[Message]:
            server.recipients = nodes
            return server.configure_train(asker.number, arrays, config, federation.grid)

        def needed(so_far: Exchange) -> int:
            asked = len(clients) - len(so_far.withheld)
            if stage.needs == "none" or (asker.turn.task and not asked):  # If all withhold, the model stays as it is.
                return 0
            return max(1, asked if self._needs_all(stage) else asker.quorum(asked))

        kind = MaskedIntake if is_protected(stage) and self.plan.masks(stage.name, asker.turn.task) else Intake
        intake = kind(server, stage, clients, federation, self._keeper(stage))
        order = {"stage": stage.name, "stage-number": place, "audience": stage.to}
        exchange = intake.ask(asker, Question(clients, order, write, intake.take, needed, stage.attempts))
        self._record(exchange, place)
        if len(exchange.replies) < needed(exchange):
            raise RunError(f"Round {asker.number} has too few usable replies to '{stage.name}'.\n{exchange.explain()}")
        if exchange.dropped or exchange.withheld:
            federation.observer.warn(f"Round {asker.number} goes on without {exchange.explain()}")

        replies = list(exchange.replies.values())
        metrics = intake.finish(asker.number, replies, self.schedule.settings) if replies else None
        asker.progress.contributions += intake.contributions
        loss = metrics.get("loss") if metrics else None
        return {
            "name": stage.name,
            "clients": list(exchange.replies),
            "dropped": exchange.dropped,
            "withheld": exchange.withheld,
            "loss": loss if isinstance(loss, float) and math.isfinite(loss) else None,
        }

    def _needs_all(self, stage: Stage) -> bool:
        """A site that misses a stage that happens once is missing for good. Only a chosen `quorum` allows that."""
        happens_once = stage.to == "arrivals" or is_closed_form(type(self.server))
        is_allowed = self.schedule.settings.allow_crashes or not self.asker.federation.has_real_sites
        return stage.needs == "all" or (happens_once and not is_allowed)

    def _keeper(self, stage: Stage) -> Keeper | None:
        settings, job = self.schedule.settings, self.asker.federation.job
        if not (settings.keep_contributions and is_closed_form(type(self.server)) and is_protected(stage)):
            return None
        domain = self.schedule.tasks[self.asker.turn.task] if job.config.scenario.has_tasks else None
        folder = RunFolder(job.out)
        own_file = folder.own_sums(self.asker.federation.run_name, self.asker.turn.task).name
        return Keeper(folder, settings, self.schedule.roster, domain, own_file)

    def _record(self, exchange: Exchange, place: int) -> None:
        progress, task = self.asker.progress, self.asker.turn.task
        progress.count(exchange)
        progress.withheld |= {f"{task}/{name}": count for name, count in exchange.withheld.items()}
        for client, reply in exchange.replies.items():
            if left_out := reply.content.metric_records["metrics"].get(LEFT_OUT):
                progress.withheld[f"{task}/{client}"] = cast(int, left_out)
                warning = f"{client} leaves out {left_out} image(s) of classes that have too few patients there."
                self.asker.federation.observer.warn(warning)
            said = reply.content["config"]
            progress.devices[client] = "".join(filter(str.isprintable, str(said.get("device"))))
            if said.get("stored"):
                progress.stored[client] = progress.earlier_rounds + self.asker.number, place
