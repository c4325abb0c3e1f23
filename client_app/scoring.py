"""Scoring a client's held-out images. No method's client half runs here, so a target's labels stay out of its reach."""

import numpy as np
import torch
from flwr.app import MetricRecord, RecordDict

from fedshift.client_app.order import Order
from fedshift.client_app.privacy.disclosure import Disclosure
from fedshift.client_app.site import Site
from fedshift.common.activity import activity
from fedshift.common.privacy.rules import SCORES
from fedshift.common.scores.calibration import Calibration, losses_by_scale
from fedshift.common.scores.counts import Counts, add_to, count
from fedshift.common.scores.records import as_record
from fedshift.common.scores.tally import Tally
from fedshift.common.training.seeds import seeded
from fedshift.common.wire import CALIBRATE, WEIGHTS, WITHHELD, Tensors, pack


def tally(site: Site, order: Order, received: dict[str, Tensors]) -> RecordDict:
    activity.begin("scoring")
    disclosure = Disclosure(site, order, received)
    is_masked = disclosure.masks_scores()
    model = site.own_model(order, received[WEIGHTS])
    counted = Tally()
    arrivals = site.config.settings.class_tasks if order.task else ()  # In the first task, no class counts as new.
    new_classes = [label for label, task in enumerate(arrivals) if task == order.task]
    scored = site.population[order.client].scored[order.task]
    for domain, rows in scored.items():
        with seeded(site.config.settings.seed, "score", order.client):
            predicted = site.images({domain: rows}, labelled=False).outputs(model).argmax(1).cpu().numpy()
        name = site.dealer.scored_as(order.client, domain)
        labels = site.corpus.domains[domain].labels[rows]
        counted.correct[name] += int((predicted == labels).sum())
        counted.total[name] += len(rows)
        if new_classes:
            is_new = np.isin(labels, new_classes)
            counted.new_correct[name] += int((predicted == labels)[is_new].sum())
            counted.new_total[name] += int(is_new.sum())
    if is_masked:
        return _packed(disclosure.of_scores({"correct": torch.tensor(counted.correct.total())}, scored))
    return RecordDict({"metrics": MetricRecord(counted.as_metrics())})


def count_scores(site: Site, order: Order, received: dict[str, Tensors]) -> RecordDict:
    """The final model's counts: on the calibration images in the stage "calibrate", and else on the scored ones."""
    activity.begin("scoring the final model")
    disclosure = Disclosure(site, order, received)
    is_masked = disclosure.masks_scores()
    model = site.own_model(order, received[WEIGHTS])
    holdings = site.population[order.client]
    calibrates = order.stage == CALIBRATE
    scored = holdings.calibration if calibrates else holdings.scored[order.task]
    if not is_masked and (images := sum(map(len, scored.values()))) < site.policy.min_shard:
        return RecordDict({"metrics": MetricRecord({WITHHELD: images})})
    counted: dict[str, Counts] = {}
    losses: dict[str, torch.Tensor] = {}
    for name, rows in scored.items():
        domain = site.corpus.domains[name]
        key = SCORES if is_masked else site.dealer.scored_as(order.client, name)
        with seeded(site.config.settings.seed, "score", order.client):
            logits = site.images({name: rows}, labelled=False).outputs(model).cpu().nan_to_num()
        decided = (order.calibration or Calibration()).decide(logits)
        counts = count(*decided, domain.labels[rows], domain.units(rows))
        add_to(counted, key, counts)
        if calibrates:
            losses[key] = losses.get(key, 0) + losses_by_scale(logits, torch.from_numpy(domain.labels[rows]))
    records = {
        key: as_record(counts) | ({"losses": losses[key]} if calibrates else {}) for key, counts in counted.items()
    }
    if is_masked:
        return _packed(disclosure.of_scores(records[SCORES], scored))
    return _packed({f"counts/{key}": record for key, record in records.items()})


def _packed(records: dict[str, Tensors]) -> RecordDict:
    return RecordDict({name: pack(record) for name, record in records.items()})
