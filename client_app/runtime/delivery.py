"""What a real site keeps when a run ends: the model, its record, and the site's own scores and predictions."""

import shlex
from pathlib import Path

import numpy as np
from torch import Tensor

from fedshift.client_app.evaluate import counts_by_domain, logits_of
from fedshift.client_app.message_config import MessageConfig
from fedshift.client_app.runtime.real import RealRuntime
from fedshift.common.errors import RefusalError
from fedshift.common.evaluation.calibration import Calibration
from fedshift.common.evaluation.metrics import evaluation_of
from fedshift.common.evaluation.verdict import scores_table
from fedshift.common.models.lora import merged
from fedshift.common.protocol.activity import activity
from fedshift.common.protocol.records import BY_GROUP, Tensors
from fedshift.common.results.predictions import as_csv, labelled
from fedshift.common.results.results_file import write_results
from fedshift.common.results.scores import Evaluation
from fedshift.common.storage.files import write_atomically
from fedshift.common.storage.model_file import ModelHeader, load_model, save_model
from fedshift.common.storage.tensor_files import save_tensors
from fedshift.common.text import aligned
from fedshift.datasets.images.pooling import by_file
from fedshift.datasets.partition.clients import Rows
from fedshift.datasets.partition.corpus import is_by_image


def keep_model(site: RealRuntime, request: MessageConfig, weights: Tensors) -> None:
    """Write a folder that every command for models opens. The target also gets a label for each of its images."""
    folder = site.folder
    model = site.own_model(request, weights)
    whole = merged(model.state_dict())
    weights = {name: tensor for name, tensor in whole.items() if name not in site.local}
    backbone = site.backbone
    header = ModelHeader(
        classes=site.corpus.classes, architecture=backbone.architecture, calibration=request.calibration
    )
    _refuse_another_model(folder.model, weights, header)
    activity.begin("keeping the final model")
    folder.write_config(site.config.as_table())
    site.trust_the_code()
    if backbone.frozen:
        save_tensors(folder.frozen, backbone.frozen.state_dict())
    save_model(folder.model, whole, header)
    if request.client == site.config.settings.target:
        everything = {name: np.arange(len(domain.labels)) for name, domain in site.corpus.domains.items()}
        _save_predictions(folder.predictions, site, request, logits_of(site, request, model, everything), everything)
    evaluation = None
    if scored := site.population[request.client].scored[request.task]:
        logits = logits_of(site, request, site.with_own_head(request, model), scored)
        _save_predictions(folder.scored_predictions, site, request, logits, scored)
        evaluation = _own_scores(site, request, logits, scored)
        print("The final model, on this site's own test images:", *aligned(scores_table(evaluation)), sep="\n")
    if has_a_head := folder.head_of(request.client).exists():
        print(f"Its own head is in use when a command gets --site {shlex.quote(request.client)}.")
    known = site.config.settings.model_dump(include={"scenario", "dataset", "preset", "backbone", "seed", "domains"})
    known |= {"status": "completed", "method": site.config.method.name, "classes": site.corpus.classes}
    known |= {
        "history": [event.model_dump() for event in request.history],
        "evaluation": evaluation and evaluation.as_json(),
        "site_heads": [request.client] if has_a_head else [],
    }
    write_results(folder.path, known)


def _refuse_another_model(path: Path, weights: Tensors, header: ModelHeader) -> None:
    """A resumed run may deliver the same again."""
    if not path.exists():
        return
    kept, kept_header = load_model(path)
    is_the_same = all(name in kept and kept[name].equal(tensor.cpu()) for name, tensor in weights.items())
    if not is_the_same or kept_header.calibration != header.calibration:
        raise RefusalError("it has another model under this run's name already, and keeps that")


def _own_scores(site: RealRuntime, request: MessageConfig, logits: dict[str, Tensor], scored: Rows) -> Evaluation:
    evaluation = evaluation_of(site.corpus.classes, counts_by_domain(site, request, logits, scored))
    unknown = [name for name in scored if is_by_image(site.corpus.domains[name], site.config.settings)]
    by_image = dict.fromkeys(site.partitioner.scored_as(request.client, name) for name in unknown)
    if any(site.corpus.domains[name].groups is not None for name in scored):
        of_groups = counts_by_domain(site, request.model_copy(update={"stage": BY_GROUP}), logits, scored)
        evaluation.by_group = evaluation_of(site.corpus.classes, of_groups)
    return evaluation.model_copy(update={"by_image": list(by_image)})


def _save_predictions(
    path: Path, site: RealRuntime, request: MessageConfig, logits: dict[str, Tensor], rows: Rows
) -> None:
    predictions = []
    for name, own_name in zip(rows, site.own_names(rows), strict=True):
        files, pooled = by_file([Path(site.data.paths[own_name][row]) for row in rows[name]], logits[name])
        predictions += labelled(files, site.corpus.classes, *(request.calibration or Calibration()).decide(pooled))
    write_atomically(path, as_csv(predictions))
