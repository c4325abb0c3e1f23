"""One round: its stages, and scoring."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message

from fedshift.common.errors import RunError
from fedshift.common.method import Server, Stage, Turn
from fedshift.common.training.seeds import seeded
from fedshift.common.wire import pack, unpack
from fedshift.server_app.checkpoint import Progress
from fedshift.server_app.exchange import Exchange, Fault
from fedshift.server_app.faults import scoring_fault, training_fault
from fedshift.server_app.federation import Federation
from fedshift.server_app.schedules import Schedule


@dataclass
class Round:
    federation: Federation
    schedule: Schedule
    server: Server
    progress: Progress
    turn: Turn

    @property
    def number(self) -> int:
        return self.progress.rounds + 1

    def play(self) -> dict[str, Any]:
        """Return the round's line of metrics.jsonl."""
        server, turn, settings = self.server, self.turn, self.server.settings
        row: dict[str, Any] = {"round": self.number, "task": turn.task + 1, "domain": self.schedule.tasks[turn.task]}
        server.turn = turn
        with seeded(settings.seed, "server", turn.task, turn.round):
            if turn.round == 1:
                server.begin_task()
            row["stages"] = [self._train(stage, place) for place, stage in enumerate(server.stages())]
        ends_task, every = turn.round == server.rounds, settings.eval_every
        if (ends_task or (every and turn.round % every == 0)) and (score := self._score()):
            row |= score
            if ends_task:
                self.progress.scores.append(score)
        return row

    def _train(self, stage: Stage, place: int) -> dict[str, Any]:
        server, clients = self.server, self.schedule.recipients(stage, self.turn)
        arrays = pack(server.weights) if stage.send_weights else ArrayRecord()

        def needed(so_far: Exchange) -> int:
            asked = len(clients) - len(so_far.withheld)
            if stage.needs == "none" or (self.turn.task and not asked):  # If all withhold, the model stays as it is.
                return 0
            return max(1, asked if stage.needs == "all" else self._quorum(asked))

        stored = self.progress.stored
        exchange = self._ask(
            list(clients),
            {
                "stage": stage.name,
                "stage-number": place,
                "audience": stage.to,
                "stored": json.dumps({name: stored[name] for name in clients if name in stored}),
            },
            lambda config: server.configure_train(self.number, arrays, config, self.federation.grid),
            partial(training_fault, server, clients),
            needed,
            stage.attempts,
        )
        self.progress.withheld |= {f"{self.turn.task}/{name}": count for name, count in exchange.withheld.items()}
        if len(exchange.replies) < needed(exchange):
            raise RunError(f"Round {self.number} has too few usable replies to '{stage.name}'.\n{exchange.explain()}")
        if exchange.dropped or exchange.withheld:
            self.federation.observer.warn(f"Round {self.number} goes on without {exchange.explain()}")

        replies = list(exchange.replies.values())
        aggregated, metrics = server.aggregate_train(self.number, replies) if replies else (None, None)
        if aggregated is not None:
            server.weights = unpack(aggregated)
        for client, reply in exchange.replies.items():
            self.progress.devices[client] = "".join(filter(str.isprintable, str(reply.content["config"].get("device"))))
            if reply.content["config"].get("stored"):
                stored[client] = self.progress.earlier_rounds + self.number, place
        loss = metrics.get("loss") if metrics else None
        return {
            "name": stage.name,
            "clients": list(exchange.replies),
            "dropped": exchange.dropped,
            "withheld": exchange.withheld,
            "loss": loss if isinstance(loss, float) and math.isfinite(loss) else None,
        }

    def _score(self) -> dict[str, Any] | None:
        if not (images := self.schedule.scorers(self.turn.task)):
            return None
        server, roster, arrays = self.server, self.schedule.roster, pack(self.server.weights)
        # An accuracy over some of the images must not pass for one over all of them.
        needed = len(images) if self.federation.scores_need_all else max(1, self._quorum(len(images)))
        exchange = self._ask(
            list(images),
            {"stage": ""},
            lambda config: server.configure_evaluate(self.number, arrays, config, self.federation.grid),
            partial(scoring_fault, roster.domains, images),
            lambda so_far: needed,
        )
        if len(exchange.replies) < needed:
            raise RunError(f"Scoring after round {self.number} is incomplete.\n{exchange.explain()}")
        counts: Any = server.aggregate_evaluate(self.number, list(exchange.replies.values()))
        # If a domain has changed since an earlier run cut its test images, a new cut would hold training images.
        changed = [
            n for n in server.settings.earlier_domains if roster.cut.get(n) not in (None, self.progress.cut.get(n))
        ]
        total = {n: counts[f"total/{n}"] for n in roster.domains if f"total/{n}" in counts and n not in changed}
        if not total:
            raise RunError(f"After round {self.number}, no site that holds test images replied.\n{exchange.explain()}")
        correct = {name: counts[f"correct/{name}"] for name in total}
        score = {
            "pooled_accuracy": 100 * sum(correct.values()) / sum(total.values()),
            "per_domain": {name: 100 * correct[name] / total[name] for name in total},
            "images": total,
        }
        if exchange.dropped:
            self.federation.observer.warn(f"The accuracy after round {self.number} leaves out {exchange.explain()}")
            score["unscored_sites"] = exchange.dropped
        return score

    def _quorum(self, asked: int) -> int:
        return math.ceil(round(self.server.settings.quorum * asked, 9))

    def _ask(
        self,
        clients: list[str],
        order: dict[str, Any],
        configure: Callable[[ConfigRecord], Iterable[Message]],
        fault: Fault,
        needed: Callable[[Exchange], int],
        attempts: int = 1,
    ) -> Exchange:
        """Ask each client until it gives a usable reply: `attempts` times, or more while there are too few."""
        federation, server, progress = self.federation, self.server, self.progress
        where = {
            "task": self.turn.task,
            "round": self.turn.round,
            "server-round": progress.earlier_rounds + self.number,
        }
        server.turn, result, waiting = replace(self.turn, stage=order["stage"]), Exchange(), clients
        for attempt in range(max(attempts, federation.attempts)):
            lacking = needed(result) - len(result.replies)
            if attempt and not (waiting and (attempt < attempts or lacking > 0)):
                break
            if attempt:
                federation.observer.warn(f"Round {self.number} asks again: {result.explain()}")
                federation.allow_restart(waiting)
            server.recipients = federation.assign(waiting, lacking)
            result = result.then(
                federation.exchange(configure(ConfigRecord(federation.preamble | where | order)), fault)
            )
            result.dropped |= {name: "it is offline" for name in waiting if name not in server.recipients}
            if len(server.recipients) < lacking:  # It has waited a whole time-out for them.
                break
            waiting = [name for name in waiting if name in result.dropped]
        progress.count(result)
        return result
