"""A head for a site that joins later, from a finished model and the site's labelled images."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedshift.client_app.loading.loader import Loader
from fedshift.client_app.site_head import labelled_features
from fedshift.common.config.reading import FileSettings
from fedshift.common.config.validation import validate
from fedshift.common.errors import UserError
from fedshift.common.evaluation.calibration import Calibration
from fedshift.common.heads.site_head import SiteHead, from_logits, from_sums
from fedshift.common.heads.tuning import ridge_for
from fedshift.common.names import agree
from fedshift.common.results.trained_images import load_trained, save_trained
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.storage.tensor_files import save_tensors
from fedshift.common.training.statistics import Statistics
from fedshift.datasets.images.decode import name_unreadable
from fedshift.datasets.partition.clients import Rows
from fedshift.datasets.partition.corpus import Corpus, decode_domains, with_copies
from fedshift.model.adapt import save_adapted, save_weights
from fedshift.model.held_out import class_ids, read_labelled
from fedshift.model.predict import Predictor

_METHOD = "a site's head"
_LEAST_IMAGES = 4


class _Settings(FileSettings):
    device: str = "auto"
    target: str | None = None  # what the site is called


def fit_new_site(run: Path, data: Path, out: Path, given: dict[str, Any], site: str | None = None) -> list[str]:
    """Return how the data was read, and then what the user should be warned of."""
    folder = RunFolder(out.absolute())
    folder.require_unused()
    settings = validate(_Settings, given)
    predictor = Predictor(run, settings.device, site, any_site=site is None)
    dataset, reading = read_labelled(predictor, data, settings)
    domains, skipped = decode_domains(dataset, class_ids(dataset, predictor.classes), reading, predictor.settings)
    here = predictor.settings.model_copy(update={"device": settings.device, "cache_precision": "fp32"})
    corpus = Corpus(with_copies(domains, dataset, here), predictor.classes, None)
    loader = Loader.for_a_model(replace(predictor.config, settings=here), predictor.backbone, corpus)
    rows = {name: np.flatnonzero(domain.train) for name, domain in domains.items() if domain.train.any()}
    if sum(map(len, rows.values())) < _LEAST_IMAGES:
        raise UserError(f"A head needs {_LEAST_IMAGES} labelled images or more, outside any test or validation split.")
    if predictor.local and site is None:
        predictor.use_unseen_site(loader.images(rows, labelled=False))

    learnt = {name: domains[name].pixels.digests[part].tolist() for name, part in rows.items()}
    trained = load_trained(predictor.folder.trained)
    were_trained_on = not set().union(*trained.values()).isdisjoint(set().union(*learnt.values()))
    head = _fit(predictor, loader, rows, were_trained_on)
    remarks = [*dataset.notes, name_unreadable(skipped) if skipped else "", dataset.passed_over.describe()]
    if predictor.calibration != Calibration():
        remarks.append("The head is calibrated on this site's images, and has no threshold.")
    remarks = [remark for remark in remarks if remark]
    with folder.written_whole():
        save_tensors(folder.head, head.as_record())
        save_weights(folder, predictor, predictor.model)
        save_adapted(folder, predictor, _METHOD, settings.target or ", ".join(rows), {"warnings": remarks})
        save_trained(folder.trained, trained, learnt)
    return [dataset.describe(agree(dataset.labels).classes), *remarks]


def _fit(predictor: Predictor, loader: Loader, rows: Rows, were_trained_on: bool) -> SiteHead:
    own = labelled_features(loader, predictor.model, rows)
    balanced = predictor.settings.class_weight == "balanced"
    if predictor.method.server.closed_form and predictor.summary:
        others = Statistics.weighted(predictor.summary)
        ridge = float(predictor.summary.get("ridge", ridge_for(others, 1)))
        return from_sums(own, others, ridge, balanced)
    logits = loader.images(rows, labelled=False).outputs(predictor.model).cpu()
    return from_logits(own, logits, balanced, were_trained_on)
