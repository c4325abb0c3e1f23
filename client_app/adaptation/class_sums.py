"""A source's sums for the closed-form start. No method's client half runs here."""

import torch
from flwr.app import RecordDict

from fedshift.client_app.evidence import features_of
from fedshift.client_app.message_config import MessageConfig
from fedshift.client_app.privacy.outgoing_filter import OutgoingFilter
from fedshift.client_app.privacy.patients import labels_of
from fedshift.client_app.runtime.base import ClientRuntime
from fedshift.common.errors import RefusalError
from fedshift.common.heads.start import FOLDS
from fedshift.common.protocol.activity import activity
from fedshift.common.protocol.records import CLASS_SUMS, Tensors
from fedshift.common.training.statistics import by_fold, on_grid, stacked


def sum_by_class(site: ClientRuntime, request: MessageConfig, received: dict[str, Tensors]) -> RecordDict:
    """The features are the untrained network's, so no weights of the server's choosing have a say in them."""
    activity.begin("summing up its features")
    settings = site.config.settings
    if not settings.closed_form_start or settings.epsilon or request.audience or request.client == settings.target:
        raise RefusalError("this run's settings allow no sums of its features by class")
    outgoing = OutgoingFilter(site, request, {})
    outgoing.check_sums(CLASS_SUMS)
    held = site.training_rows(request)
    rows = site.fit_to_train(held, outgoing.is_masked)
    if not rows or site.has_too_few(rows):
        return outgoing.withheld(held)
    features = on_grid(features_of(site.config.method, site.fresh_model(), site.images(rows, labelled=False)))
    labels = torch.from_numpy(labels_of(site.corpus, rows))
    folds = by_fold(features, labels, len(site.corpus.classes), site.folds(rows, FOLDS), FOLDS)
    return outgoing.of_sums({CLASS_SUMS: stacked(folds)}, rows)
