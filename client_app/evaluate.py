"""Scoring a client's held-out images. No method's client half runs here, so a target's labels stay out of its reach."""

from functools import reduce
from operator import add

import numpy as np
import torch
from flwr.app import ConfigRecord, MetricRecord, RecordDict
from torch import Tensor, nn

from fedshift.client_app.message_config import Order
from fedshift.client_app.privacy.outgoing_filter import Disclosure
from fedshift.client_app.privacy.outgoing_scores import OutgoingScores
from fedshift.client_app.runtime.base import Site
from fedshift.common.evaluation.calibration import Calibration, losses_by_scale
from fedshift.common.evaluation.count_records import as_record, domain_record, template
from fedshift.common.evaluation.counts import Counts, add_to, count
from fedshift.common.evaluation.tally import Tally
from fedshift.common.privacy.rules import SCORES
from fedshift.common.protocol.activity import activity
from fedshift.common.protocol.wire import CALIBRATE, FIGURES, WEIGHTS, Tensors, pack
from fedshift.common.training.seeds import seeded
from fedshift.datasets.partition.clients import Rows


def tally(site: Site, order: Order, received: dict[str, Tensors]) -> RecordDict:
    activity.begin("scoring")
    disclosure = Disclosure(site, order, received)
    is_masked = disclosure.masks_scores()
    held = site.population[order.client].scored[order.task]
    if not (scored := site.with_enough_patients(held)):
        return disclosure.withheld(held)
    counted = Tally()
    arrivals = site.config.settings.class_tasks if order.task else ()  # In the first task, no class counts as new.
    new_classes = [label for label, task in enumerate(arrivals) if task == order.task]
    for domain, logits in logits_of(site, order, site.own_model(order, received[WEIGHTS]), scored).items():
        name = site.dealer.scored_as(order.client, domain)
        labels = site.corpus.domains[domain].labels[scored[domain]]
        is_right = logits.argmax(1).numpy() == labels
        counted.correct[name] += int(is_right.sum())
        counted.total[name] += len(labels)
        if new_classes:
            is_new = np.isin(labels, new_classes)
            counted.new_correct[name] += int(is_right[is_new].sum())
            counted.new_total[name] += int(is_new.sum())
    if is_masked:
        return _packed(disclosure.masked({SCORES: {"correct": torch.tensor(counted.correct.total())}}, scored))
    return RecordDict({"metrics": MetricRecord(counted.as_metrics())})


def count_scores(site: Site, order: Order, received: dict[str, Tensors]) -> RecordDict:
    """The final model's counts: on the calibration images in the stage "calibrate", and else on the scored ones."""
    activity.begin("scoring the final model")
    disclosure = Disclosure(site, order, received)
    is_masked = disclosure.masks_scores()
    holdings = site.population[order.client]
    calibrates = order.stage == CALIBRATE
    held = holdings.calibration if calibrates else holdings.scored[order.task]
    if not (scored := site.with_enough_patients(held)):
        return disclosure.withheld(held)
    logits = logits_of(site, order, site.own_model(order, received[WEIGHTS]), scored)
    counted = counts_by_domain(site, order, logits, scored)
    outgoing = OutgoingScores(site, calibrates)
    losses = {name: outgoing.losses(each) for name, each in _losses(site, order, logits, scored).items()}

    def record(counts: Counts, names: list[str], sites: int = 1) -> Tensors:
        more = {"losses": reduce(add, (losses[name] for name in names))} if calibrates else {}
        return as_record(outgoing.counts(counts, sites)) | more

    if not is_masked:
        return _packed({domain_record(name): record(counts, [name]) for name, counts in counted.items()})
    sums = {SCORES: record(reduce(add, counted.values()), list(counted), disclosure.sites_in_the_sum)}
    if calibrates or not disclosure.sends_figures:
        return _packed(disclosure.masked(sums, scored))
    nothing = template(outgoing.kind, len(site.corpus.classes))
    sums |= {
        domain_record(name): record(counted[name], [name]) if name in counted else nothing for name in order.shared
    }
    reply = _packed(disclosure.masked(sums, scored))
    reply["config"] = ConfigRecord({FIGURES: outgoing.figures(counted).model_dump_json()})
    return reply


def logits_of(site: Site, order: Order, model: nn.Module, scored: Rows) -> dict[str, Tensor]:
    logits = {}
    for name, rows in scored.items():
        with seeded(site.config.settings.seed, "score", order.client):
            logits[name] = site.images({name: rows}, labelled=False).outputs(model).cpu().nan_to_num()
    return logits


def counts_by_domain(site: Site, order: Order, logits: dict[str, Tensor], scored: Rows) -> dict[str, Counts]:
    counted: dict[str, Counts] = {}
    for name, rows in scored.items():
        domain = site.corpus.domains[name]
        decided = (order.calibration or Calibration()).decide(logits[name])
        counts = count(*decided, domain.labels[rows], site.keyed(domain.units(rows)))
        add_to(counted, site.dealer.scored_as(order.client, name), counts)
    return counted


def _losses(site: Site, order: Order, logits: dict[str, Tensor], scored: Rows) -> dict[str, Tensor]:
    losses: dict[str, Tensor] = {}
    for name, rows in scored.items() if order.stage == CALIBRATE else ():
        key = site.dealer.scored_as(order.client, name)
        labels = torch.from_numpy(site.corpus.domains[name].labels[rows])
        losses[key] = losses.get(key, 0) + losses_by_scale(logits[name], labels)
    return losses


def _packed(records: dict[str, Tensors]) -> RecordDict:
    return RecordDict({name: pack(record) for name, record in records.items()})
