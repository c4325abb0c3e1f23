"""Calibrating the final model and scoring it, from the clients' counts."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from operator import add

import numpy as np
import torch
from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from fedshift.common.config.settings import Settings
from fedshift.common.errors import RunError, UserError, suggest
from fedshift.common.evaluation.calibration import SCALES, Calibration, fit_temperature, fit_two_classes
from fedshift.common.evaluation.count_records import domain_record, expanded, from_record, kind_of_counts, template
from fedshift.common.evaluation.counts import add_to
from fedshift.common.evaluation.metrics import AnyCounts, scores_of
from fedshift.common.evaluation.operating_point import CONFIDENCE, misses_allowed, too_few
from fedshift.common.evaluation.positive_class import positive_class
from fedshift.common.names import match_domain
from fedshift.common.privacy.rules import SCORES, masks_scores, masks_sum
from fedshift.common.protocol.records import BY_GROUP, CALIBRATE, FIGURES, WEIGHTS, Tensors, mismatch
from fedshift.common.protocol.wire import addressed, pack, unpack_all
from fedshift.common.results.scores import Evaluation, OwnFigures
from fedshift.server_app.evaluation.accuracy import can_mask_scores, scorable
from fedshift.server_app.messaging.collect import collect
from fedshift.server_app.messaging.exchange import TOO_FEW, Exchange, is_withheld
from fedshift.server_app.messaging.requests import ClientRequest, Requester
from fedshift.server_app.schedule import Schedule


def check_threshold(settings: Settings, classes: tuple[str, ...]) -> None:
    """Before any training. A model that outgrows its two classes is calibrated without a threshold."""
    if settings.sensitivity and len(classes) != 2 and not settings.init_from:
        raise UserError(
            f"A threshold for `sensitivity` needs two classes, but there are {len(classes)}. "
            "Set one after the run, with `fedshift threshold`."
        )
    if (asked := settings.positive_class) and not match_domain(asked, classes):
        raise UserError(f"positive-class={asked} is not among the classes. {suggest(asked, classes)}")
    if settings.sensitivity and len(classes) == 2 and positive_class(settings, classes) is None:
        raise UserError(
            f"Which class is `sensitivity` for, {' or '.join(classes)}? Say so with --set positive-class=NAME."
        )


def _are_all(cases: int, images: int, stage: str) -> bool:
    """The server does not know how many groups the images make."""
    return 0 < cases <= images if stage == BY_GROUP else cases == images


@dataclass
class Totals:
    """They are whole numbers, so the order in which replies are added does not matter."""

    overall: AnyCounts | None = None
    per_domain: dict[str, AnyCounts] = field(default_factory=dict)
    per_site: dict[str, AnyCounts] = field(default_factory=dict)
    figures: dict[str, OwnFigures] = field(default_factory=dict)  # of the sites whose counts were masked
    losses: np.ndarray = field(default_factory=lambda: np.zeros(len(SCALES), dtype=np.int64))
    dropped: dict[str, str] = field(default_factory=dict)


@dataclass
class FinalEvaluation:
    requester: Requester
    schedule: Schedule
    weights: Tensors
    own_heads: bool = False

    def calibrate(self) -> Calibration | None:
        settings = self.schedule.settings
        classes = self.schedule.roster.classes
        observer = self.requester.federation.observer
        if not settings.calibration:
            return None
        images = {member.name: member.calibration for member in self.schedule.roster.members if member.calibration}
        totals = self._collect(images, CALIBRATE, None)
        counts = totals.overall
        if counts is None or (counts.images_by_class > 0).sum() < 2:
            observer.warn("The model is not calibrated and has no threshold: that needs images of two classes.")
            return None
        if len(classes) > 2:
            if settings.sensitivity:
                observer.warn("The model now has more than two classes, so it has no threshold for `sensitivity`.")
            return fit_temperature(totals.losses)
        sizes = counts.images_by_class
        named = positive_class(settings, classes)
        positive = int(sizes[1] <= sizes[0]) if named is None else named
        calibration = fit_two_classes(counts, positive, settings.sensitivity)
        observer.say(
            f"Calibrated on {counts.images:,} held-out images, {sizes[positive]:,} of them {classes[positive]}. "
            f"An image is labelled {classes[positive]} from a probability of {calibration.threshold:.3g}."
        )
        patients = int(counts.groups[positive])
        if settings.sensitivity and misses_allowed(patients, settings.sensitivity) is None:
            observer.warn(
                f"{too_few(patients, classes[positive], settings.sensitivity)} The threshold finds all of those."
            )
        elif settings.sensitivity:
            observer.say(
                f"With {CONFIDENCE:.0%} confidence it finds {settings.sensitivity:.0%} over all sites together. "
                "`fedshift threshold` sets one for each site."
            )
        return calibration

    def evaluate(self, calibration: Calibration | None) -> tuple[Evaluation, dict[str, AnyCounts]] | None:
        """The scores, and those counts of each site that are not masked. None if no client has scored."""
        found = self._evaluate("score", calibration)
        if found and self.schedule.roster.has_groups and (by_group := self._evaluate(BY_GROUP, calibration)):
            found[0].by_group = by_group[0]
        return found

    def _evaluate(self, stage: str, calibration: Calibration | None) -> tuple[Evaluation, dict[str, AnyCounts]] | None:
        totals = self._collect(self.schedule.scorers(self.requester.turn.task), stage, calibration)
        roster = self.schedule.roster
        if totals.overall is None:
            return None
        per_domain = {name: each for own in totals.figures.values() for name, each in own.per_domain.items()}
        per_domain |= {name: scores_of(counts, roster.classes) for name, counts in totals.per_domain.items()}
        per_site = {site: own.site for site, own in totals.figures.items()}
        per_site |= {site: scores_of(counts, roster.classes) for site, counts in totals.per_site.items()}
        evaluation = Evaluation(
            overall=scores_of(totals.overall, roster.classes),
            per_domain={name: per_domain[name] for name in roster.domains if name in per_domain},
            per_site=dict(sorted(per_site.items())),
            unscored_sites={site: TOO_FEW for site in roster.unscored if site not in per_site} | totals.dropped,
            by_image=[name for name in roster.by_image if name in per_domain or not per_domain],
        )
        counts = totals.per_site if self.requester.federation.has_real_sites else totals.per_domain
        return evaluation, {name: counts[name] for name in (*sorted(per_site), *roster.domains) if name in counts}

    def _collect(self, images: dict[str, int], stage: str, calibration: Calibration | None) -> Totals:
        requester = self.requester
        totals = Totals()
        if not images:
            return totals
        arrays = pack(self.weights)
        masked = self._masked_records(images, stage)
        if masked and not can_mask_scores(requester, self.schedule, images):
            return totals

        def write(nodes: dict[str, int], config: ConfigRecord) -> Iterable[Message]:
            return addressed(nodes, f"{MessageType.EVALUATE}.counts", config, {WEIGHTS: arrays})

        def take(client: str, reply: Message) -> str | None:
            if is_withheld(reply):
                return None
            content, reply.content = reply.content, RecordDict()
            if masked:
                return self._add_figures(totals, client, images[client], content, stage)
            return self._add(totals, client, images[client], unpack_all(content), stage)

        def needed(so_far: Exchange) -> int:
            return 0 if masked else requester.scorers_needed(len(images)) - len(so_far.withheld)

        order: dict[str, object] = {
            "stage": stage,
            "shared": self._shared_domains(images) if masked and len(masked) > 1 else [],
        }
        order |= {"own-heads": self.own_heads}
        order |= {"calibration": calibration.model_dump_json()} if calibration else {}
        exchange, sums = collect(requester, ClientRequest(images, order, write, take, needed), masked)
        requester.progress.dropped_replies += len(exchange.dropped)
        totals.dropped = exchange.dropped | dict.fromkeys(exchange.withheld, TOO_FEW)
        warn = requester.federation.observer.warn
        if len(exchange.replies) < needed(exchange):
            raise RunError(f"Too few sites sent their counts to {stage} the final model.\n{exchange.explain()}")
        if masked and sums is None:
            warn(f"There are no counts to {stage} the final model; --resume asks again. Missing: {exchange.explain()}")
        elif totals.dropped:
            warn(f"The counts to {stage} the final model leave out {exchange.explain()}")
        if sums:
            totals.figures = {site: own for site, own in totals.figures.items() if site in exchange.replies}
            self._add_sums(totals, sums, sum(images[name] for name in exchange.replies), stage)
        return totals

    def _masked_records(self, images: dict[str, int], stage: str) -> dict[str, Tensors] | None:
        """What the masked sum is made of. None if the counts go unmasked."""
        settings = self.schedule.settings
        overall = {SCORES: self._template(stage)}
        if masks_scores(settings, min(images)):
            return overall
        is_all_scorable = len(scorable(self.schedule, self.requester.progress)) == len(self.schedule.roster.domains)
        if not (settings.secure_aggregation == "auto" and masks_sum(settings, len(images)) and is_all_scorable):
            return None
        shared = [] if stage == CALIBRATE else self._shared_domains(images)
        return overall | {domain_record(name): self._template(stage) for name in shared}

    def _shared_domains(self, clients: Iterable[str]) -> list[str]:
        """No one site has the figures of these. A simulated client may have any domain."""
        roster = self.schedule.roster
        holders = Counter(name for client in clients for name in roster.held.get(client, roster.domains))
        return [name for name in roster.domains if holders[name] > 1]

    def _template(self, stage: str) -> Tensors:
        losses = {"losses": torch.empty(len(SCALES), dtype=torch.int64)} if stage == CALIBRATE else {}
        return template(kind_of_counts(self.schedule.settings), len(self.schedule.roster.classes)) | losses

    def _add(self, totals: Totals, client: str, images: int, records: dict[str, Tensors], stage: str) -> str | None:
        """Return why the reply must not be used, if so."""
        wrong = f"its counts are not those of its {images} images"
        like = self._template(stage)
        if not self.requester.federation.has_real_sites:
            records = {name: expanded(record) for name, record in records.items()}
        domains = {domain_record(name): name for name in self.schedule.roster.domains}
        if records.keys() - domains.keys() or any(mismatch(record, like) for record in records.values()):
            return wrong
        losses = {domains[key]: record.pop("losses", torch.tensor(0)).numpy() for key, record in records.items()}
        counted = {domains[key]: from_record(record) for key, record in records.items()}
        if not all(each.is_possible() for each in counted.values()) or not _are_all(
            sum(c.images for c in counted.values()), images, stage
        ):
            return wrong
        for name in counted.keys() & set(scorable(self.schedule, self.requester.progress)):
            totals.losses += losses[name]
            totals.overall = reduce(add, filter(None, (totals.overall, counted[name])))
            add_to(totals.per_domain, name, counted[name])
            if self.requester.federation.has_real_sites:
                add_to(totals.per_site, client, counted[name])
        return None

    def _add_figures(self, totals: Totals, client: str, images: int, content: RecordDict, stage: str) -> str | None:
        roster = self.schedule.roster
        if not (self.requester.federation.has_real_sites and FIGURES in content.config_records.get("config", {})):
            return None
        own = OwnFigures.model_validate_json(str(content["config"][FIGURES]))
        is_well_formed = all(each.is_about(roster.classes) for each in (own.site, *own.per_domain.values()))
        if (
            not is_well_formed
            or not _are_all(own.site.images, images, stage)
            or own.per_domain.keys() - set(roster.held[client])
        ):
            return f"its figures are not those of its {images} images"
        totals.figures[client] = own
        return None

    def _add_sums(self, totals: Totals, sums: dict[str, Tensors], images: int, stage: str) -> None:
        totals.losses += sums[SCORES].pop("losses", torch.tensor(0)).numpy()
        totals.overall = from_record(sums[SCORES])
        shared = [name for name in self.schedule.roster.domains if domain_record(name) in sums]
        counted = {name: from_record(sums[domain_record(name)]) for name in shared}
        totals.per_domain = {name: counts for name, counts in counted.items() if counts.images}
        is_possible = all(each.is_possible() for each in (totals.overall, *totals.per_domain.values()))
        if not is_possible or not _are_all(totals.overall.images, images, stage):
            raise RunError(f"The masked counts to {stage} the final model are not those of {images} images.")
