"""A site's part in a comparison of one run: it scores each model on each fold, and sends only the figures."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from flwr.app import ConfigRecord, RecordDict
from torch import Tensor

from fedshift.client_app.message_config import MessageConfig
from fedshift.client_app.privacy.outgoing_filter import OutgoingFilter
from fedshift.client_app.privacy.outgoing_scores import OutgoingScores
from fedshift.client_app.privacy.patients import patients_of
from fedshift.client_app.runtime.base import ClientRuntime
from fedshift.client_app.site_head import are_summed, labelled_features
from fedshift.common.errors import RefusalError
from fedshift.common.evaluation.calibration import Calibration
from fedshift.common.evaluation.count_records import as_record, compressed
from fedshift.common.evaluation.counts import count
from fedshift.common.evaluation.metrics import gaps_between
from fedshift.common.heads.gaussian import Head
from fedshift.common.heads.site_head import Labelled, from_sums
from fedshift.common.protocol.activity import activity
from fedshift.common.protocol.records import FEDERATED, FIGURES, SUMMARY, WEIGHTS, Tensors
from fedshift.common.protocol.wire import pack
from fedshift.common.results.comparison import SiteComparison
from fedshift.common.training.statistics import Statistics, by_fold, folds_in, total, without_fold
from fedshift.datasets.partition.corpus import is_by_image


def compare_models(site: ClientRuntime, request: MessageConfig, received: dict[str, Tensors]) -> RecordDict:
    activity.begin("comparing the models")
    settings = site.config.settings
    outgoing = OutgoingFilter(site, request, received)
    if not settings.study or outgoing.masks_scores():
        raise RefusalError("this run's settings allow no comparison")
    rows = site.training_rows(request)
    folds = site.folds(rows, settings.folds or 1)
    is_scored = folds < settings.study
    patients = patients_of(site.corpus, rows)
    if len(folds.unique()) < 2 or len(np.unique(patients[is_scored.numpy()])) < max(1, site.policy.min_shard):
        return outgoing.withheld(rows)

    own = labelled_features(site, site.own_model(request, received[WEIGHTS]), rows)
    federation, federated = ({key: each.cpu() for key, each in received[name].items()} for name in (SUMMARY, FEDERATED))
    logits = _Folds(site, own, folds, are_summed(site, request, rows), folds_in(federation), federated).logits()
    units = np.concatenate([site.corpus.domains[name].units(part) for name, part in rows.items()])
    truth = own.labels[is_scored].numpy(), site.keyed(units[is_scored.numpy()])
    counts = {arm: count(*Calibration().decide(each[is_scored]), *truth) for arm, each in logits.items()}
    coarse = OutgoingScores(site, calibrates=False)
    found = SiteComparison(
        scores={arm: coarse.scores(each) for arm, each in counts.items()},
        differences=gaps_between({arm: coarse.counts(each) for arm, each in counts.items()}),
        by_image=any(is_by_image(site.corpus.domains[name], settings) for name in rows),
    )
    reply = RecordDict({"config": ConfigRecord({FIGURES: found.model_dump_json()})})
    if not settings.deployed:  # for the report's curves
        reply["personal"] = pack(compressed(as_record(counts["personal"])))
    return reply


@dataclass
class _Folds:
    site: ClientRuntime
    own: Labelled
    folds: Tensor
    is_summed: Tensor
    federation: list[Statistics]
    federated: Tensors  # the server's head for each fold

    def logits(self) -> dict[str, Tensor]:
        """By model, each image's logits from the one that has not seen its fold."""
        settings = self.site.config.settings
        alone = self._sums(torch.ones_like(self.is_summed))
        summed = alone if self.is_summed.all() else self._sums(self.is_summed)
        others = [everyone - ours for everyone, ours in zip(self.federation, summed, strict=True)]
        logits = defaultdict[str, Tensor](lambda: self.own.features.new_zeros(len(self.folds), self.own.classes))
        for fold in range(len(self.federated["ridge"])):
            heads = {
                "alone": self._solved(without_fold(alone, fold)),
                "unseen": self._solved(without_fold(others, fold)),
            }
            heads["federated"] = Head(self.federated["weight"][fold], self.federated["bias"][fold])
            heads["personal"] = self._personal(fold, others) if settings.site_heads else heads["federated"]
            if not settings.deployed:  # The pooled images have the federation's sums.
                heads["pooled"] = heads["federated"]
            members = self.folds == fold
            for arm, head in heads.items():
                logits[arm][members] = head(self.own.features[members])
            activity.advance(int(members.sum()))
        return logits

    def _sums(self, chosen: Tensor) -> list[Statistics]:
        own = self.own.subset(chosen)
        return by_fold(own.features, own.labels, own.classes, self.folds[chosen], len(self.federation))

    def _solved(self, folds: Sequence[Statistics]) -> Head:
        return self.site.config.method().head_from(folds, self.site.setup)[0]

    def _personal(self, fold: int, others: list[Statistics]) -> Head:
        ridge = float(self.federated["ridge"][fold])
        balanced = self.site.config.settings.class_weight == "balanced"
        return from_sums(self.own.subset(self.folds != fold), total(without_fold(others, fold)), ridge, balanced).own
