"""Fitting a site's own head at the end of a run. The head stays at the site, and the reply is empty."""

import numpy as np
import torch
from flwr.app import RecordDict
from torch import Tensor, nn

from fedshift.client_app.evidence import features_of
from fedshift.client_app.loading.loader import Loader
from fedshift.client_app.message_config import MessageConfig
from fedshift.client_app.privacy.patients import hash_folds, labels_of, patients_of
from fedshift.client_app.runtime.base import ClientRuntime
from fedshift.common.errors import RefusalError
from fedshift.common.heads.site_head import FOLDS, Labelled, SiteHead, from_logits, from_sums
from fedshift.common.protocol.activity import activity
from fedshift.common.protocol.records import SUMMARY, WEIGHTS, Tensors
from fedshift.common.storage.tensor_files import save_tensors
from fedshift.common.training.statistics import Statistics, total
from fedshift.datasets.partition.clients import Rows


def fit_head(site: ClientRuntime, request: MessageConfig, received: dict[str, Tensors]) -> RecordDict:
    activity.begin("fitting its own head")
    settings = site.config.settings
    if not settings.site_heads:
        raise RefusalError("this run's settings ask for no head of its own")
    file = site.run_folder(request).head_of(request.client)
    if file.exists() or not (rows := site.training_rows(request)):  # A resumed run asks again.
        return RecordDict()
    model = site.own_model(request, received[WEIGHTS])
    own = labelled_features(site, model, rows)
    try:
        head = _fitted(site, request, received, model, own)
    except Exception as error:
        if not settings.epsilon:
            raise
        # The server chooses what goes into the fit, so whether it fails would tell it of the exact sums.
        print(f"Warning: no head could be fitted ({type(error).__name__}), so the site uses the shared model.")
        head = SiteHead.shared(own.features.shape[1], own.classes)
    file.parent.mkdir(exist_ok=True)
    save_tensors(file, head.as_record())
    return RecordDict()


def _fitted(
    site: ClientRuntime, request: MessageConfig, received: dict[str, Tensors], model: nn.Module, own: Labelled
) -> SiteHead:
    rows = site.training_rows(request)
    balanced = site.config.settings.class_weight == "balanced"
    if SUMMARY not in received:
        logits = site.images(rows, labelled=False).outputs(model).cpu().nan_to_num()
        return from_logits(own, logits, balanced, were_trained_on=True)
    summary = {name: tensor.cpu() for name, tensor in received[SUMMARY].items()}
    others = Statistics.weighted(summary) - total(own.subset(are_summed(site, request, rows)).sums())
    solved = from_sums(own, others, float(summary["ridge"]), balanced)
    return SiteHead(*site.config.method().with_own_head(model, solved.own))


def labelled_features(site: Loader, model: nn.Module, rows: Rows) -> Labelled:
    features = features_of(site.config.method, model, site.images(rows, labelled=False))
    folds = hash_folds(patients_of(site.corpus, rows), FOLDS)
    labels = labels_of(site.corpus, rows)
    return Labelled(features, torch.from_numpy(labels), torch.from_numpy(folds), len(site.corpus.classes))


def are_summed(site: ClientRuntime, request: MessageConfig, rows: Rows) -> Tensor:
    """For each image, whether it went into the federation's sums."""
    summed = site.fit_to_train(rows, request.was_masked) if request.client in request.summed else {}
    return torch.from_numpy(np.concatenate([np.isin(part, summed.get(name, ())) for name, part in rows.items()]))
