"""One run from start to end: rounds of stages, scoring, and a checkpoint after every round."""

import json
import math
import shutil
import time
import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid

from fedshift.common.config.resolve import Job
from fedshift.common.errors import RunError
from fedshift.common.method import Stage, Turn
from fedshift.common.record.folder import RunFolder
from fedshift.common.record.results import mark_ended, read_results, write_results
from fedshift.common.record.tensor_files import save_tensors
from fedshift.common.training.seeds import seeded
from fedshift.common.wire import pack, unpack
from fedshift.server_app.checkpoint import Progress, inherit_checkpoint, restore_checkpoint, save_checkpoint
from fedshift.server_app.federation import Exchange, Federation, training_fault
from fedshift.server_app.observer import Observer
from fedshift.server_app.schedules import SCHEDULES


def serve(grid: Grid, job: Job, observer: Observer) -> dict[str, Any]:
    """Carry out a job, and return what results.json then holds."""
    folder = RunFolder(job.out)
    if not job.resume:
        folder.require_unused()
    run = _Run(grid, job, folder, observer)
    with folder.claimed(job.resume):
        run.open()
        try:
            run.complete()
        except BaseException as error:
            if isinstance(error, Exception):
                mark_ended(job.out, "failed", str(error) or repr(error))
            else:
                mark_ended(job.out, "stopped", "interrupted")
            raise
    return read_results(job.out)


class _Run:
    def __init__(self, grid: Grid, job: Job, folder: RunFolder, observer: Observer) -> None:
        self.folder, self.observer, self.clock = folder, observer, time.monotonic()
        self.federation = Federation(grid, job.config.settings.round_timeout)
        self.preamble = {
            "launch": uuid.uuid4().hex,
            "settings": json.dumps(job.config.as_table()),
            "store": str(folder.sites),
        }
        self.roster = self.federation.greet(ConfigRecord(dict(self.preamble)))
        for note in self.roster.notes:
            observer.warn(note)
        self.config = job.config.completed_by(self.roster)
        method, self.settings = self.config.method, self.config.settings
        self.schedule = SCHEDULES[method.scenario](self.settings, self.roster)
        setup, self.backbone, model = self.config.build(self.roster.classes)
        self.server = method.server(setup, model)
        self.progress = Progress(
            method=method.name,
            images=self.roster.fingerprint,
            frozen=self.backbone.fingerprint if self.backbone.frozen else "",
            cut=self.roster.cut,
        )
        self.first_task = len(self.settings.earlier_domains)
        self.total = (len(self.schedule.tasks) - self.first_task) * self.server.rounds

    def open(self) -> None:
        """Bring the folder and the server to the last checkpoint. If it does not fit, nothing is changed."""
        folder = self.folder
        if folder.checkpoint.exists() or folder.metrics.exists():
            self.progress = restore_checkpoint(folder.checkpoint, self.server, self.progress)
        elif self.settings.init_from:
            earlier = RunFolder(Path(self.settings.init_from))
            self.progress = inherit_checkpoint(earlier.checkpoint, self.server, self.progress)
            if earlier.sites.is_dir():
                shutil.copytree(earlier.sites, folder.sites, dirs_exist_ok=True)
        folder.write_config(self.config.as_table())
        if self.backbone.frozen and not folder.frozen.exists():
            save_tensors(folder.frozen, self.backbone.frozen.state_dict())
        save_checkpoint(folder.checkpoint, self.server, self.progress)
        folder.keep_metrics(self.progress.rounds)
        self._write_results("running")
        self.observer.summarise(self.server)
        self.observer.started(folder.path, self.progress.rounds, self.total)

    def complete(self) -> None:
        while self.progress.rounds < self.total:
            task, done = divmod(self.progress.rounds, self.server.rounds)
            row = self._play(Turn(self.first_task + task, done + 1))
            self.progress.rounds += 1
            self.progress.seconds += (now := time.monotonic()) - self.clock
            self.clock = now
            row |= self.progress.model_dump(include={"seconds", "bytes_up", "bytes_down"})
            self.folder.append_metrics(row)
            save_checkpoint(self.folder.checkpoint, self.server, self.progress)
            self._write_results("running")
            self.observer.round_ended(row)
        self._save_model(None)
        self._write_results("completed")

    def _play(self, turn: Turn) -> dict[str, Any]:
        server, number = self.server, self.progress.rounds + 1
        row: dict[str, Any] = {"round": number, "task": turn.task + 1, "domain": self.schedule.tasks[turn.task]}
        server.turn = turn
        with seeded(self.settings.seed, "server", turn.task, turn.round):
            if turn.round == 1:
                server.begin_task()
            row["stages"] = [self._train(stage, place, turn) for place, stage in enumerate(server.stages())]
        ends_task, every = turn.round == server.rounds, self.settings.eval_every
        if (ends_task or (every and turn.round % every == 0)) and (score := self._score(turn)):
            row |= score
            if ends_task:
                self.progress.scores.append(score)
        if ends_task and self.config.method.scenario == "incremental":
            self._save_model(turn.task)
        return row

    def _address(self, turn: Turn, clients: list[str], **more: int | str) -> ConfigRecord:
        self.server.turn, self.server.recipients = turn, self.federation.assign(clients)
        number = self.progress.earlier_rounds + self.progress.rounds + 1
        where = {"task": turn.task, "round": turn.round, "server-round": number}
        return ConfigRecord({**self.preamble, **where, "stage": turn.stage, **more})

    def _train(self, stage: Stage, place: int, turn: Turn) -> dict[str, Any]:
        server, number = self.server, self.progress.rounds + 1
        clients = self.schedule.recipients(stage, turn)
        arrays = pack(server.weights) if stage.send_weights else ArrayRecord()

        def ask(names: list[str]) -> Exchange:
            config = self._address(replace(turn, stage=stage.name), names, audience=stage.to, **{"stage-number": place})
            messages = server.configure_train(number, arrays, config, self.federation.grid)
            return self.federation.exchange(messages, partial(training_fault, server))

        exchange = ask(clients)
        for _ in range(stage.attempts - 1):
            if exchange.dropped:
                self.observer.warn(f"Round {number} asks again: {exchange.explain()}")
                exchange = exchange.then(ask([name for name in clients if name in exchange.dropped]))
        self._count(exchange)
        self.progress.withheld |= {f"{turn.task}/{name}": count for name, count in exchange.withheld.items()}
        needed = {"all": max(len(clients) - len(exchange.withheld), 1), "one": 1, "none": 0}[stage.needs]
        if turn.task and not (exchange.replies or exchange.dropped):  # All withhold, but there is a model already.
            needed = 0
        if len(exchange.replies) < needed:
            raise RunError(f"Round {number} has too few usable replies to '{stage.name}'.\n{exchange.explain()}")
        if exchange.dropped or exchange.withheld:
            self.observer.warn(f"Round {number} goes on without {exchange.explain()}")

        replies = list(exchange.replies.values())
        aggregated, metrics = server.aggregate_train(number, replies) if replies else (None, None)
        if aggregated is not None:
            server.weights = unpack(aggregated)
        for client, reply in exchange.replies.items():
            self.progress.devices[client] = str(reply.content["config"].get("device"))
        loss = metrics.get("loss") if metrics else None
        return {
            "name": stage.name,
            "clients": list(exchange.replies),
            "dropped": exchange.dropped,
            "withheld": exchange.withheld,
            "loss": loss if isinstance(loss, float) and math.isfinite(loss) else None,
        }

    def _score(self, turn: Turn) -> dict[str, Any] | None:
        if not (clients := self.schedule.scorers(turn.task)):
            return None
        server, number, config = self.server, self.progress.rounds + 1, self._address(turn, clients)
        messages = server.configure_evaluate(number, pack(server.weights), config, self.federation.grid)
        exchange = self._count(self.federation.exchange(messages))
        if exchange.dropped:  # An accuracy over some of the images would pass for one over all of them.
            raise RunError(f"Scoring after round {number} is incomplete.\n{exchange.explain()}")
        counts: Any = server.aggregate_evaluate(number, list(exchange.replies.values()))
        # If a domain has changed since an earlier run cut its test images, a new cut would hold training images.
        unchanged = [
            name for name in self.roster.domains if self.roster.cut.get(name) in (None, self.progress.cut.get(name))
        ]
        domains = unchanged if self.settings.init_from else self.roster.domains
        total = {name: counts[f"total/{name}"] for name in domains if f"total/{name}" in counts}
        correct = {name: counts[f"correct/{name}"] for name in total}
        return {
            "pooled_accuracy": 100 * sum(correct.values()) / sum(total.values()),
            "per_domain": {name: 100 * correct[name] / total[name] for name in total},
            "images": total,
        }

    def _count(self, exchange: Exchange) -> Exchange:
        self.progress.bytes_up += exchange.bytes_up
        self.progress.bytes_down += exchange.bytes_down
        self.progress.dropped_replies += len(exchange.dropped)
        return exchange

    def _save_model(self, task: int | None) -> None:
        save_tensors(
            self.folder.model if task is None else self.folder.task_model(task),
            self.server.weights,
            classes=self.roster.classes,
            architecture=self.backbone.architecture.model_dump(),
        )

    def _write_results(self, status: str) -> None:
        results = {"status": status, "method": self.config.method.name, "scenario": self.config.method.scenario}
        results |= self.settings.model_dump(include={"dataset", "preset", "backbone", "seed", "domains"})
        results |= self.roster.model_dump(include={"classes"}) | self.schedule.figures(self.progress.scores)
        results |= self.progress.model_dump(include={"rounds", "seconds", "bytes_up", "bytes_down", "dropped_replies"})
        results |= {"withheld_images": sum(self.progress.withheld.values()), "devices": self.progress.devices}
        if self.settings.init_from:
            results |= self.settings.model_dump(include={"init_from", "earlier_domains"})
        write_results(self.folder.path, results)
