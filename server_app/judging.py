"""Calibrating the final model and scoring it, from the clients' counts."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from fedshift.common.config.settings import Settings
from fedshift.common.errors import RunError, UserError, suggest
from fedshift.common.names import match_domain
from fedshift.common.privacy.rules import SCORES, masks_scores, threshold_for
from fedshift.common.record.scores import Evaluation
from fedshift.common.scores.calibration import SCALES, Calibration, fit_temperature, fit_two_classes
from fedshift.common.scores.counts import Counts, add_to
from fedshift.common.scores.metrics import evaluation_of
from fedshift.common.scores.positive import positive_class
from fedshift.common.scores.records import from_record, template
from fedshift.common.wire import CALIBRATE, WEIGHTS, WITHHELD, Tensors, addressed, mismatch, pack, unpack_all
from fedshift.server_app.asking import Asker, Question
from fedshift.server_app.exchange import Exchange, no_fault
from fedshift.server_app.schedule import Schedule
from fedshift.server_app.scoring import can_mask_scores, scorable
from fedshift.server_app.secure_sum import secure_sum


def check_threshold(settings: Settings, classes: tuple[str, ...]) -> None:
    """Before any training. A model that outgrows its two classes is calibrated without a threshold."""
    if settings.sensitivity and len(classes) != 2 and not settings.init_from:
        raise UserError(f"A threshold for `sensitivity` needs two classes, but there are {len(classes)}.")
    if (asked := settings.positive_class) and not match_domain(asked, classes):
        raise UserError(f"positive-class={asked} is not among the classes. {suggest(asked, classes)}")
    if settings.sensitivity and len(classes) == 2 and positive_class(settings, classes) is None:
        raise UserError(
            f"Which class is `sensitivity` for, {' or '.join(classes)}? Say so with --set positive-class=NAME."
        )


@dataclass
class Totals:
    """They are whole numbers, so the order in which replies are added does not matter."""

    overall: Counts | None = None
    per_domain: dict[str, Counts] = field(default_factory=dict)
    per_site: dict[str, Counts] = field(default_factory=dict)
    losses: np.ndarray = field(default_factory=lambda: np.zeros(len(SCALES), dtype=np.int64))
    dropped: dict[str, str] = field(default_factory=dict)


@dataclass
class Judge:
    asker: Asker
    schedule: Schedule
    weights: Tensors

    def calibrate(self) -> Calibration | None:
        settings = self.schedule.settings
        classes = self.schedule.roster.classes
        observer = self.asker.federation.observer
        if not settings.calibration:
            return None
        images = {member.name: member.calibration for member in self.schedule.roster.members if member.calibration}
        totals = self._collect(images, CALIBRATE, None)
        counts = totals.overall
        if counts is None or (counts.confusion.sum(1) > 0).sum() < 2:
            observer.warn("The model is not calibrated and has no threshold: that needs images of two classes.")
            return None
        if len(classes) > 2:
            if settings.sensitivity:
                observer.warn("The model now has more than two classes, so it has no threshold for `sensitivity`.")
            return fit_temperature(totals.losses)
        sizes = counts.confusion.sum(1)
        named = positive_class(settings, classes)
        positive = int(sizes[1] <= sizes[0]) if named is None else named
        calibration = fit_two_classes(counts, positive, settings.sensitivity)
        observer.say(
            f"Calibrated on {counts.images:,} held-out images, {sizes[positive]:,} of them {classes[positive]}. "
            f"An image is labelled {classes[positive]} from a probability of {calibration.threshold:.3g}."
        )
        return calibration

    def evaluate(self, calibration: Calibration | None) -> tuple[Evaluation, dict[str, Counts]] | None:
        """The scores, and the counts of each site. None if no client has labelled images to score."""
        if not (images := self.schedule.scorers(self.asker.turn.task)):
            return None
        totals = self._collect(images, "score", calibration)
        roster = self.schedule.roster
        if totals.overall is None:
            return None
        per_domain = {name: totals.per_domain[name] for name in roster.domains if name in totals.per_domain}
        per_site = dict(sorted(totals.per_site.items()))
        evaluation = evaluation_of(roster.classes, per_domain, per_site, totals.overall)
        by_image = [name for name in roster.by_image if name in per_domain or not per_domain]
        return evaluation.model_copy(
            update={"unscored_sites": totals.dropped, "by_image": by_image}
        ), per_site or per_domain

    def _collect(self, images: dict[str, int], stage: str, calibration: Calibration | None) -> Totals:
        asker = self.asker
        totals = Totals()
        arrays = pack(self.weights)
        if not images:
            return totals

        def write(nodes: dict[str, int], config: ConfigRecord) -> Iterable[Message]:
            kind = f"{MessageType.EVALUATE}.counts"
            return addressed(nodes, kind, config, {WEIGHTS: arrays}, asker.federation.timeout)

        def take(client: str, reply: Message) -> str | None:
            if WITHHELD in reply.content.metric_records.get("metrics", {}):
                return None
            records = unpack_all(reply.content)
            reply.content = RecordDict()
            return self._add(totals, client, images[client], records, stage)

        order = {"stage": stage} | ({"calibration": calibration.model_dump_json()} if calibration else {})
        if masks_scores(self.schedule.settings, min(images)):
            return self._collect_masked(Question(images, order, write, no_fault, lambda so_far: 0), stage)

        def needed(so_far: Exchange) -> int:
            return asker.scorers_needed(len(images)) - len(so_far.withheld)

        exchange = asker.ask(Question(images, order, write, take, needed))
        asker.progress.dropped_replies += len(exchange.dropped)
        if len(exchange.replies) < needed(exchange):
            raise RunError(f"Too few sites sent their counts to {stage} the final model.\n{exchange.explain()}")
        if exchange.dropped or exchange.withheld:
            asker.federation.observer.warn(f"The counts to {stage} the final model leave out {exchange.explain()}")
        totals.dropped = exchange.dropped | dict.fromkeys(exchange.withheld, "it has fewer images than its min-shard")
        return totals

    def _collect_masked(self, question: Question, stage: str) -> Totals:
        """These counts must be over the sites that scored the last round. If one has gone, the run does without."""
        asker = self.asker
        totals = Totals()
        observer = self.asker.federation.observer
        if not can_mask_scores(asker, self.schedule, question.images):
            return totals
        threshold = threshold_for(len(question.images), self.schedule.settings.min_group)
        outcome = secure_sum(asker, question, {SCORES: self._template(stage)}, threshold, asker.federation.attempts)
        totals.dropped = outcome.exchange.dropped
        left_out = outcome.exchange.explain()
        asker.progress.dropped_replies += len(totals.dropped)
        if outcome.sums is None:
            observer.warn(f"There are no counts to {stage} the final model; --resume asks again. Missing: {left_out}")
            return totals
        if totals.dropped:
            observer.warn(f"The counts to {stage} the final model leave out {left_out}")
        record = outcome.sums[SCORES]
        totals.losses += record.pop("losses", torch.tensor(0)).numpy()
        totals.overall = from_record(record)
        images = sum(question.images[name] for name in outcome.exchange.replies)
        if not totals.overall.is_possible() or totals.overall.images != images:
            raise RunError(f"The masked counts to {stage} the final model are not those of {images} images.")
        return totals

    def _template(self, stage: str) -> Tensors:
        losses = {"losses": torch.empty(len(SCALES), dtype=torch.int64)} if stage == CALIBRATE else {}
        return template(len(self.schedule.roster.classes)) | losses

    def _add(self, totals: Totals, client: str, images: int, records: dict[str, Tensors], stage: str) -> str | None:
        """Return why the reply must not be used, if so."""
        roster = self.schedule.roster
        wrong = f"its counts are not those of its {images} images"
        like = self._template(stage)
        records = {name.removeprefix("counts/"): record for name, record in records.items()}
        if records.keys() - set(roster.domains) or any(mismatch(record, like) for record in records.values()):
            return wrong
        losses = {name: record.pop("losses", torch.tensor(0)).numpy() for name, record in records.items()}
        counted = {name: from_record(record) for name, record in records.items()}
        if not all(map(Counts.is_possible, counted.values())) or sum(c.images for c in counted.values()) != images:
            return wrong
        for name in counted.keys() & set(scorable(self.schedule, self.asker.progress)):
            totals.losses += losses[name]
            totals.overall = totals.overall + counted[name] if totals.overall else counted[name]
            add_to(totals.per_domain, name, counted[name])
            if self.asker.federation.has_real_sites:
                add_to(totals.per_site, client, counted[name])
        return None
