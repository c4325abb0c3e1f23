"""A client's part in the evidence without labels. No method's client half runs here."""

from functools import partial

import torch
from flwr.app import RecordDict
from torch import Tensor, nn

from fedshift.client_app.message_config import MessageConfig
from fedshift.client_app.privacy.outgoing_filter import OutgoingFilter
from fedshift.client_app.runtime.base import ClientRuntime
from fedshift.common.errors import RefusalError
from fedshift.common.evaluation.calibration import Calibration
from fedshift.common.evaluation.unlabelled import observe
from fedshift.common.method import Images, Method
from fedshift.common.privacy.rules import SCORES
from fedshift.common.protocol.activity import activity
from fedshift.common.protocol.records import EVIDENCE, START, SUMMARY, WEIGHTS, Tensors
from fedshift.common.protocol.wire import pack
from fedshift.common.training.seeds import seeded
from fedshift.common.training.statistics import Statistics, on_grid

_MOST_IMAGES = 2000  # in a client's summary


def summarise(site: ClientRuntime, request: MessageConfig, received: dict[str, Tensors]) -> RecordDict:
    """The sums of the final model's features over the client's training images, whatever their class."""
    activity.begin("summing up its features")
    settings = site.config.settings
    if not settings.evidence or settings.epsilon or request.audience:
        raise RefusalError("this run's settings allow no summary of its features")
    outgoing = OutgoingFilter(site, request, received)
    outgoing.check_sums(SUMMARY)
    rows = {name: part for task in site.population[request.client].train for name, part in task.items()}
    if site.has_too_few(rows):
        return outgoing.withheld(rows)
    with seeded(settings.seed, "summary", request.client):
        images = site.images(rows, labelled=False).sample(_MOST_IMAGES)
        features = features_of(site.config.method, site.own_model(request, received[WEIGHTS]), images)
    statistics = Statistics.empty(features.shape[1], 1)
    statistics.add(on_grid(features), torch.zeros(len(features), dtype=torch.int64))
    return outgoing.of_sums({SUMMARY: statistics.as_record()}, rows)


def examine(site: ClientRuntime, request: MessageConfig, received: dict[str, Tensors]) -> RecordDict:
    """What the target can tell of the final model from its own images."""
    activity.begin("gathering evidence")
    if not site.config.settings.evidence or request.client != site.config.settings.target:
        raise RefusalError("only the target of a run with evidence=true gives evidence")
    if SUMMARY in received:
        site.keep_summary(received[SUMMARY])
    site.policy.check_unprotected({SCORES})
    if site.has_too_few(rows := site.training_rows(request)):
        return OutgoingFilter(site, request, received).withheld(rows)
    images = site.images(rows, labelled=False)
    model = site.own_model(request, received[WEIGHTS])
    calibration = request.calibration or Calibration()
    with seeded(site.config.settings.seed, "evidence"):
        after = labels_of(model, images, calibration)
        before = labels_of(site.own_model(request, received[START]), images, calibration) if START in received else None
        features = features_of(site.config.method, model, images)
    record = observe(features, before, after, len(site.corpus.classes), received.get(SUMMARY))
    return RecordDict({EVIDENCE: pack(record)})


def features_of(method: type[Method], model: nn.Module, images: Images) -> Tensor:
    return images.outputs(model, partial(method().features_of, model)).cpu().double().nan_to_num()


def labels_of(model: nn.Module, images: Images, calibration: Calibration) -> Tensor:
    return torch.from_numpy(calibration.decide(images.outputs(model).nan_to_num())[1])
