"""One run from start to end, with a checkpoint after every round."""

import json
import shutil
import time
from contextlib import closing, suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from flwr.serverapp import Grid

from fedshift.common.config.config import Config
from fedshift.common.config.resolve import Job
from fedshift.common.config.settings import is_pretrained
from fedshift.common.errors import UserError
from fedshift.common.evaluation.calibration import Calibration
from fedshift.common.evaluation.count_records import save_counts
from fedshift.common.evaluation.verdict import warnings_about
from fedshift.common.method import Turn
from fedshift.common.method.server import weights_to_send
from fedshift.common.models.lora import is_of_an_adapter, merged
from fedshift.common.models.trial import try_backbone
from fedshift.common.privacy.rules import meanings_of
from fedshift.common.protocol.records import CLASS_SUMS, SUMMARY
from fedshift.common.results.results_file import mark_ended, read_results, write_results
from fedshift.common.storage.model_file import ModelHeader, save_model
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.storage.tensor_files import save_tensors
from fedshift.common.version import VERSION
from fedshift.server_app.aggregation.masking_plan import plan_masks
from fedshift.server_app.checkpoint import Progress, Snapshot, inherit_checkpoint, restore_checkpoint, save_checkpoint
from fedshift.server_app.evaluation.accuracy import score
from fedshift.server_app.evaluation.adaptation import StartAndChoice
from fedshift.server_app.evaluation.at_each_site import AtEachSite, shares_sums
from fedshift.server_app.evaluation.final_scores import FinalEvaluation, check_threshold
from fedshift.server_app.evaluation.gather_evidence import EvidenceCollector
from fedshift.server_app.messaging.federation import Federation, Simulation
from fedshift.server_app.messaging.requests import Requester
from fedshift.server_app.reporting.observer import Observer
from fedshift.server_app.reporting.trackers import scalars_of, tracker_for
from fedshift.server_app.rounds import Round
from fedshift.server_app.run_results import RunResults
from fedshift.server_app.saving import Saver
from fedshift.server_app.scenarios import SCHEDULES
from fedshift.server_app.sites.deployment import Deployment


def serve(grid: Grid, job: Job, observer: Observer) -> dict[str, Any]:
    """Carry out a job, and return what results.json then holds."""
    folder = RunFolder(job.out)
    if not job.resume:
        folder.require_unused()
    tracker_for(job.config.settings)  # A missing library stops the run before it reads any image.
    run = _Run(grid, job, folder, observer)
    with folder.claimed(job.resume):
        run.open()
        try:
            run.complete()
        except BaseException as error:
            with suppress(OSError):  # On a full disk, the first error is the one to tell.
                if isinstance(error, Exception):
                    mark_ended(job.out, "failed", str(error) or repr(error))
                else:
                    mark_ended(job.out, "stopped", "interrupted")
            raise
        finally:
            if run.tracker:
                run.tracker.close(run.is_complete)
    return read_results(job.out)


def ask_if_tiny(grid: Grid, observer: Observer, config: Config) -> bool:
    """Before there is a job, since the default backbone depends on it."""
    replies = _federation(grid, Job(config, Path(), resume=False), observer).ask_before_the_run("sizes")
    return all(reply.content["config"]["tiny"] is True for reply in replies)


def _federation(grid: Grid, job: Job, observer: Observer) -> Federation:
    return (Deployment if job.config.settings.deployed else Simulation)(grid, job, observer)


class _Run:
    def __init__(self, grid: Grid, job: Job, folder: RunFolder, observer: Observer) -> None:
        self.folder = folder
        self.observer = observer
        self.clock = time.monotonic()
        self.federation = _federation(grid, job, observer)
        self.roster = self.federation.greet()
        self.config = job.config.completed_by(self.roster)
        observer.introduce(self.config)
        observer.tell_of_the_data(self.roster)
        method, self.settings = self.config.method, self.config.settings
        check_threshold(self.settings, self.roster.classes)
        self.schedule = SCHEDULES[self.config.scenario.name](self.settings, self.roster)
        setup, self.backbone, model = self.config.build(self.roster.classes)
        if is_pretrained(self.settings.backbone):
            try_backbone(self.backbone, self.settings)
        self.server = method.server(setup, model)
        self.local = self.config.local_weights(model)
        self.server.weights = {name: tensor for name, tensor in self.server.weights.items() if name not in self.local}
        self.federation.preamble["fixed"] = self.server.fixed_weights.fingerprint
        shares = shares_sums(self.server, sum(any(member.train) for member in self.roster.members))
        asked = {
            CLASS_SUMS: self.config.starts_from_a_head(model),
            SUMMARY: EvidenceCollector.needs_a_summary(self.server),
        }
        self.plan = plan_masks(self.schedule, method, [record for record in asked if asked[record]], shares)
        self.federation.announce(self.plan, self.plan.describe(meanings_of(method)))
        self.progress = Progress(
            method=method.name,
            images=self.roster.fingerprint,
            frozen=self.backbone.fingerprint if self.backbone.frozen else "",
            code=[self.federation.code] if self.federation.code else [],
            cut=self.roster.cut,
        )
        self.results = RunResults(self.config, self.schedule, self.federation, self.plan)
        self.calibration: Calibration | None = None
        self.is_complete = False
        self.first_task = len(self.settings.earlier_domains)
        self.total = (len(self.schedule.tasks) - self.first_task) * self.server.rounds

    def open(self) -> None:
        """Bring the folder and the server to the last checkpoint. If it does not fit, nothing is changed."""
        folder, earlier = self.folder, None
        if folder.checkpoint.exists() or folder.metrics.exists():
            self.progress = restore_checkpoint(folder.checkpoint, self.server, self.progress)
        elif folder.model.exists():
            raise UserError(f"{folder.path} holds a finished model but no checkpoint, so there is nothing to resume.")
        elif self.settings.init_from:
            earlier = RunFolder(Path(self.settings.init_from))
            same_clients = earlier.enrolment.exists() == self.federation.has_real_sites
            self.progress = inherit_checkpoint(
                earlier.checkpoint, self.server, self.progress, self.roster.earlier, same_clients
            )
        self.federation.check_backbone(self.progress.frozen)
        folder.write_config(self.config.as_table())
        self.federation.begin(folder)
        for kept in filter(Path.is_dir, (earlier.sites, earlier.contributions) if earlier else ()):
            shutil.copytree(kept, folder.path / kept.name, dirs_exist_ok=True)
        self.progress.versions = sorted({*self.progress.versions, VERSION})
        if self.backbone.frozen and not folder.frozen.exists():
            save_tensors(folder.frozen, self.backbone.frozen.state_dict())
        save_checkpoint(folder.checkpoint, self.server, self.progress)
        folder.keep_metrics(self.progress.rounds)
        for row in folder.read_metrics():
            self.results.note_who_trained(row)
        write_results(folder.path, self._results("running"))
        tracker = tracker_for(self.settings)
        self.tracker = tracker(folder.path, self.config, self.progress.rounds) if tracker else None
        self.observer.summarise(self.server)
        self.observer.started(folder.path, self.progress.rounds, self.total)

    def complete(self) -> None:
        collector = EvidenceCollector(self.schedule, self.server, self.folder)
        adaptation = StartAndChoice(self.schedule, self.server, self.folder)
        if self.config.starts_from_a_head(self.server.model) and not self.progress.rounds:
            adaptation.begin(self._requester(1), self.plan, self._feature_width())
        with closing(Saver()) as saver:
            while self.progress.rounds < self.total:
                row = self._play_a_round(collector, saver)
                self._save_the_round(row, saver)
                if self.tracker:
                    self.tracker.add(scalars_of(row), row["round"])
                self.observer.round_ended(row)
            saver.wait()
        self._choose(adaptation)
        final = FinalEvaluation(self._requester(self.total), self.schedule, weights_to_send(self.server))
        self.calibration = final.calibrate()
        if self.calibration:
            self.results.found["calibration"] = self.calibration.model_dump()
        self._save_model(None)
        self._score_with_the_threshold(final.requester)
        self._evaluate(final)
        summary = collector.summarise(final.requester, self.plan, self._feature_width)
        if evidence := collector.examine(final.requester, summary, self.calibration):
            self.results.found["evidence"] = evidence.model_dump()
            self.progress.warnings += evidence.warnings
        self._deliver()
        results = self._results("completed")
        write_results(self.folder.path, results)
        if self.tracker:
            figures = {key: results.get(key) for key in self.config.scenario.headline}
            self.tracker.add({f"final/{key}": x for key, x in figures.items() if x is not None}, self.total + 1)
        self.is_complete = True

    def _choose(self, adaptation: StartAndChoice) -> None:
        """The checkpoint keeps the adapted weights, so a resumed run chooses anew."""
        requester = self._requester(self.total)
        if not (chosen := adaptation.choose(requester)):
            return
        choice, other = chosen
        self.results.found["choice"] = choice.model_dump()
        save_model(self.folder.beside_the_delivered().model, merged(other), self._header())
        if choice.delivered == "start":
            self.progress.scores = list(filter(None, [score(requester, self.schedule, self.server)]))

    def _score_with_the_threshold(self, requester: Requester) -> None:
        """It is part of the final model, which must have one accuracy."""
        if not (self.calibration and self.settings.sensitivity and self.progress.scores):
            return
        if found := score(requester, self.schedule, self.server, calibration=self.calibration):
            self.progress.scores[-1] = found.model_copy(update={"task": self.progress.scores[-1].task})

    def _evaluate(self, final: FinalEvaluation) -> None:
        """Where sites have heads of their own, the run's scores are those with the heads."""
        trained = sorted({client for client, _ in self.results.trained})
        at_each_site = AtEachSite(final.requester, self.schedule, self.server, self.plan, trained)
        if site_heads := at_each_site.fit_heads():
            self.results.found["site_heads"] = site_heads
            if last := score(final.requester, self.schedule, self.server, own_heads=True):
                self.progress.scores = [last]
            if shared := final.evaluate(self.calibration):
                self.results.found["shared_evaluation"] = shared[0].as_json()
                save_counts(self.folder.shared_counts, shared[1])
        if judged := replace(final, own_heads=bool(site_heads)).evaluate(self.calibration):
            evaluation, counts = judged
            self.results.found["evaluation"] = evaluation.as_json()
            save_counts(self.folder.counts, counts)
            self.progress.warnings += warnings_about(evaluation)  # The closing lines show them.
        if self.settings.study:
            compared, counts = at_each_site.compare()
            self.results.found["comparison"] = {site: each.model_dump() for site, each in compared.items()}
            save_counts(self.folder.counts, counts)

    def _play_a_round(self, collector: EvidenceCollector, saver: Saver) -> dict[str, Any]:
        """Return its line of metrics.jsonl."""
        requester = self._requester(self.progress.rounds + 1)
        row = Round(requester, self.schedule, self.server, self.plan, saver).play()
        self.results.note_who_trained(row)
        saver.wait()
        if requester.turn.round == self.server.rounds and requester.turn.task in self.config.scenario.task_domains(
            self.settings
        ):
            self._save_model(requester.turn.task)
        self.progress.rounds += 1
        collector.note_the_start(self.progress, self.progress.rounds == self.total)
        now = time.monotonic()
        self.progress.seconds += now - self.clock
        self.clock = now
        self.progress.warnings = self.results.warnings(self.progress)
        return row | self.progress.model_dump(include={"seconds", "bytes_up", "bytes_down"})

    def _save_the_round(self, row: dict[str, Any], saver: Saver) -> None:
        snapshot = Snapshot(self.server, self.progress)
        results = deepcopy(self._results("running"))

        def save() -> None:
            self.folder.append_metrics(row)
            snapshot.save(self.folder.checkpoint)
            write_results(self.folder.path, results)

        saver.start(save)
        if self.federation.has_real_sites:  # They should not train a round that a full disk would throw away.
            saver.wait()

    @torch.no_grad()
    def _feature_width(self) -> int:
        side = self.settings.image_size
        blank = self.backbone.prepare(torch.zeros(2, side, side, 3, dtype=torch.uint8))
        return self.config.method().features_of(self.server.model.eval(), blank).shape[1]

    def _requester(self, number: int) -> Requester:
        task, done = divmod(number - 1, self.server.rounds)
        task += self.first_task
        clients = sum(bool(member.train[task]) for member in self.roster.members)
        return Requester(self.federation, self.progress, Turn(task, done + 1, clients=clients), number)

    def _deliver(self) -> None:
        order = self._requester(self.total).position(member.name for member in self.roster.members)
        if self.calibration:
            order["calibration"] = self.calibration.model_dump_json()
        order["own-heads"] = "site_heads" in self.results.found
        order["history"] = json.dumps(self._results("completed")["history"])
        delivery = self.federation.deliver(weights_to_send(self.server), order, bool(self.local))
        self.progress.count(delivery)
        if delivery.dropped:
            self.observer.warn(f"Use --resume later to send the final model to {delivery.explain()}")

    def _header(self) -> ModelHeader:
        return ModelHeader(
            classes=self.roster.classes,
            architecture=self.backbone.architecture,
            local=tuple(sorted(name for name in self.local if not is_of_an_adapter(name))),
            calibration=self.calibration,
        )

    def _save_model(self, task: int | None) -> None:
        path = self.folder.model if task is None else self.folder.task_model(task)
        save_model(path, merged(self.server.weights), self._header())

    def _results(self, status: str) -> dict[str, Any]:
        return self.results.as_json(status, self.progress)
