"""Scoring a client's held-out images. No method's client half runs here, so a target's labels stay out of its reach."""

from functools import reduce
from operator import add

import numpy as np
import torch
from flwr.app import ConfigRecord, MetricRecord, RecordDict
from torch import Tensor, nn

from fedshift.client_app.message_config import MessageConfig
from fedshift.client_app.privacy.outgoing_filter import OutgoingFilter
from fedshift.client_app.privacy.outgoing_scores import OutgoingScores
from fedshift.client_app.runtime.base import ClientRuntime
from fedshift.common.evaluation.by_group import Cases
from fedshift.common.evaluation.calibration import Calibration, losses_by_scale
from fedshift.common.evaluation.count_records import as_record, compressed, domain_record, template
from fedshift.common.evaluation.counts import Counts, add_to
from fedshift.common.evaluation.tally import Tally
from fedshift.common.privacy.rules import SCORES
from fedshift.common.protocol.activity import activity
from fedshift.common.protocol.records import BY_GROUP, CALIBRATE, FIGURES, WEIGHTS, Tensors
from fedshift.common.protocol.wire import pack
from fedshift.common.training.seeds import seeded
from fedshift.datasets.partition.clients import Rows


def tally(site: ClientRuntime, request: MessageConfig, received: dict[str, Tensors]) -> RecordDict:
    activity.begin("scoring")
    outgoing = OutgoingFilter(site, request, received)
    is_masked = outgoing.masks_scores()
    holdings = site.population[request.client]
    held = site.partitioner.ahead(holdings, request.task) if request.ahead else holdings.scored[request.task]
    if not (scored := site.with_enough_patients(held)):
        return outgoing.withheld(held)
    counted = Tally()
    arrivals = site.config.settings.class_tasks if request.task else ()  # In the first task, no class counts as new.
    new_classes = [label for label, task in enumerate(arrivals) if task == request.task]
    model = site.fresh_model(request.task) if request.untrained else site.model_to_score(request, received[WEIGHTS])
    for domain, logits in logits_of(site, request, model, scored).items():
        name = site.partitioner.scored_as(request.client, domain)
        labels = site.corpus.domains[domain].labels[scored[domain]]
        is_right = (request.calibration or Calibration()).decide(logits)[1] == labels
        counted.correct[name] += int(is_right.sum())
        counted.total[name] += len(labels)
        if new_classes:
            is_new = np.isin(labels, new_classes)
            counted.new_correct[name] += int(is_right[is_new].sum())
            counted.new_total[name] += int(is_new.sum())
    if is_masked:
        return _packed(outgoing.masked({SCORES: {"correct": torch.tensor(counted.correct.total())}}, scored))
    return RecordDict({"metrics": MetricRecord(counted.as_metrics())})


def count_scores(site: ClientRuntime, request: MessageConfig, received: dict[str, Tensors]) -> RecordDict:
    """The final model's counts: on the calibration images in the stage "calibrate", and else on the scored ones."""
    activity.begin("scoring the final model")
    outgoing = OutgoingFilter(site, request, received)
    is_masked = outgoing.masks_scores()
    holdings = site.population[request.client]
    calibrates = request.stage == CALIBRATE
    held = holdings.calibration if calibrates else holdings.scored[request.task]
    if not (scored := site.with_enough_patients(held)):
        return outgoing.withheld(held)
    logits = logits_of(site, request, site.model_to_score(request, received[WEIGHTS]), scored)
    counted = counts_by_domain(site, request, logits, scored)
    coarse = OutgoingScores(site, calibrates)
    losses = {name: coarse.losses(each) for name, each in _losses(site, request, logits, scored).items()}

    def record(counts: Counts, names: list[str], sites: int = 1) -> Tensors:
        more = {"losses": reduce(add, (losses[name] for name in names))} if calibrates else {}
        return as_record(coarse.counts(counts, sites)) | more

    if not is_masked:
        records = {domain_record(name): record(counts, [name]) for name, counts in counted.items()}
        is_real = site.config.settings.deployed
        return _packed(records if is_real else {name: compressed(each) for name, each in records.items()})
    sums = {SCORES: record(reduce(add, counted.values()), list(counted), outgoing.sites_in_the_sum)}
    if calibrates or not outgoing.sends_figures:
        return _packed(outgoing.masked(sums, scored))
    nothing = template(coarse.kind, len(site.corpus.classes))
    sums |= {
        domain_record(name): record(counted[name], [name]) if name in counted else nothing for name in request.shared
    }
    reply = _packed(outgoing.masked(sums, scored))
    reply["config"] = ConfigRecord({FIGURES: coarse.figures(counted).model_dump_json()})
    return reply


def logits_of(site: ClientRuntime, request: MessageConfig, model: nn.Module, scored: Rows) -> dict[str, Tensor]:
    logits = {}
    for name, rows in scored.items():
        with seeded(site.config.settings.seed, "score", request.client):
            logits[name] = site.images({name: rows}, labelled=False).outputs(model).cpu().nan_to_num()
    return logits


def counts_by_domain(
    site: ClientRuntime, request: MessageConfig, logits: dict[str, Tensor], scored: Rows
) -> dict[str, Counts]:
    counted: dict[str, Counts] = {}
    for name, rows in scored.items():
        domain = site.corpus.domains[name]
        calibration = request.calibration or Calibration()
        cases = Cases(
            calibration.decide(logits[name])[0], domain.labels[rows], site.keyed(domain.units(rows)), calibration
        )
        if request.stage == BY_GROUP:
            cases = cases.by_group(site.config.settings, site.corpus.classes)
        counts = cases.counts()
        add_to(counted, site.partitioner.scored_as(request.client, name), counts)
    return counted


def _losses(site: ClientRuntime, request: MessageConfig, logits: dict[str, Tensor], scored: Rows) -> dict[str, Tensor]:
    losses: dict[str, Tensor] = {}
    for name, rows in scored.items() if request.stage == CALIBRATE else ():
        key = site.partitioner.scored_as(request.client, name)
        labels = torch.from_numpy(site.corpus.domains[name].labels[rows])
        losses[key] = losses.get(key, 0) + losses_by_scale(logits[name], labels)
    return losses


def _packed(records: dict[str, Tensors]) -> RecordDict:
    return RecordDict({name: pack(record) for name, record in records.items()})
