"""The target's choice between the adapted model and the start. No method's client half runs here."""

import numpy as np
import torch
from flwr.app import RecordDict

from fedshift.client_app.adaptation.knowledge import knowledge_of
from fedshift.client_app.evidence import features_of
from fedshift.client_app.message_config import MessageConfig
from fedshift.client_app.privacy.outgoing_filter import OutgoingFilter
from fedshift.client_app.runtime.base import ClientRuntime
from fedshift.common.errors import RefusalError
from fedshift.common.evaluation.fall_back import Knowledge, weigh
from fedshift.common.heads.start import Start
from fedshift.common.privacy.rules import SCORES
from fedshift.common.protocol.activity import activity
from fedshift.common.protocol.records import CHOICE, CLASS_SUMS, START, WEIGHTS, Tensors
from fedshift.common.protocol.wire import pack
from fedshift.common.results.choice import REASONS
from fedshift.common.training.seeds import seeded


def choose(site: ClientRuntime, request: MessageConfig, received: dict[str, Tensors]) -> RecordDict:
    activity.begin("weighing the adapted model")
    settings = site.config.settings
    if not settings.fall_back or request.client != settings.target:
        raise RefusalError("only the target of a run with fall-back=true chooses a model")
    site.policy.check_unprotected({SCORES})
    if site.has_too_few(rows := site.training_rows(request)):
        return OutgoingFilter(site, request, received).withheld(rows)
    images = site.images(rows, labelled=False)
    start = Start.from_record(received[CLASS_SUMS]) if CLASS_SUMS in received else None
    with seeded(settings.seed, "choice"):
        models = [site.own_model(request, received[name]) for name in (START, WEIGHTS)]
        before, after = (images.outputs(model).cpu().nan_to_num() for model in models)
        features = features_of(site.config.method, models[0], images)
    reason, correction = weigh(features, before, after, start, knowledge_at(site, request.client))
    return RecordDict({CHOICE: pack({"reason": torch.tensor(list(REASONS).index(reason)), "correction": correction})})


def knowledge_at(site: ClientRuntime, client: str) -> Knowledge:
    rows = site.population[client].train[0]
    digests = np.concatenate([site.corpus.domains[name].pixels.digests[part] for name, part in rows.items()])
    return knowledge_of(site.config.settings, site.corpus.classes, digests)


def check_knowledge(site: ClientRuntime) -> None:
    """Before the run, so that a mistake in it costs no training."""
    for client in site.population.keys() & {site.config.settings.target}:
        knowledge_at(site, client)
