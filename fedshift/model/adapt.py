"""Adapting a finished model to one site's unlabelled images, on this machine alone. See docs/guides/adapting.md."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fedshift.client_app.adaptation.knowledge import knowledge_of
from fedshift.client_app.evidence import features_of, labels_of
from fedshift.client_app.loading.loader import Loader
from fedshift.common.config.config import Config
from fedshift.common.config.groups import Network
from fedshift.common.config.limits import refuse_excess
from fedshift.common.config.options import keys_of
from fedshift.common.config.reading import FileSettings, Reading
from fedshift.common.config.request import Request, read_run_config
from fedshift.common.config.resolve import resolve
from fedshift.common.errors import RunError, UserError
from fedshift.common.evaluation.calibration import Calibration
from fedshift.common.evaluation.fall_back import Knowledge, weigh
from fedshift.common.evaluation.unlabelled import evidence_of, observe
from fedshift.common.method import Images, Start, Turn, frozen_copy
from fedshift.common.networks.axes import declared_axes
from fedshift.common.protocol.records import CLASS_SUMS, SUMMARY, WEIGHTS, all_finite
from fedshift.common.results.choice import Choice
from fedshift.common.results.evidence import Evidence
from fedshift.common.results.history import Event
from fedshift.common.results.predictions import as_csv, labelled
from fedshift.common.results.results_file import history_of, write_results
from fedshift.common.scenarios.adaptation import Adaptation
from fedshift.common.storage.files import write_atomically
from fedshift.common.storage.model_file import ModelHeader, save_model
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.training.seeds import seeded
from fedshift.common.version import VERSION
from fedshift.datasets.audit.non_samples import refuse_masks
from fedshift.datasets.images.decode import name_unreadable
from fedshift.datasets.images.pooling import by_file
from fedshift.datasets.partition.corpus import Corpus, pixels_for
from fedshift.datasets.partition.domain import UNLABELLED, Domain
from fedshift.datasets.reading.file_index import FileIndex
from fedshift.datasets.reading.items import Item
from fedshift.model.predict import Predictor, find_images, remarks_on
from fedshift.strategies import adapter_for, find_method

_OF_THE_MODEL = keys_of(Network) - {"cache-frozen", "cache-precision"} | {"preset", "fit", "pixel-rule"}
_LEAST_IMAGES = 10


@dataclass
class Adapted:
    method: str
    evidence: Evidence
    choice: Choice | None
    remarks: list[str]


def adapt(run: Path, data: Path, out: Path, given: dict[str, Any], site: str | None = None) -> Adapted:
    """`given` are the adapting method's settings. `site` says whose weights to start from, if sites keep some."""
    folder = RunFolder(out.absolute())
    folder.require_unused()
    predictor = Predictor(run, given.get("device", "auto"), site, any_site=site is None)
    config = _config_of_the_adapter(predictor, data, given)
    paths, digests, images, remarks = _read_images(predictor, config, data)
    knowledge = knowledge_of(config.settings, predictor.classes, digests)
    if predictor.local and site is None:
        predictor.use_unseen_site(images)
    model, classes = predictor.model, predictor.classes
    unadapted = frozen_copy(model)
    before = labels_of(model, images, Calibration())
    start = _train(predictor, config, images)
    choice = _choose(predictor, unadapted, images, start, knowledge) if config.settings.fall_back else None
    delivered, other = (unadapted, model) if choice and choice.delivered == "start" else (model, unadapted)
    is_corrected = choice is not None and choice.corrected
    is_unchanged = delivered is unadapted and not (is_corrected or predictor.local or predictor.head_file)
    calibration = predictor.calibration if is_unchanged else Calibration()
    if calibration != predictor.calibration:
        remarks.append("The run's calibration and threshold do not hold for the adapted model, so it has neither.")
    logits = images.outputs(delivered)
    after = torch.from_numpy(Calibration().decide(logits)[1])
    features = features_of(predictor.method, delivered, images)
    evidence = evidence_of(observe(features, before, after, len(classes), predictor.summary), classes)
    adapted = Adapted(config.method.name, evidence, choice, remarks)
    with folder.written_whole():
        files, logits = by_file(paths, logits)
        predictions = sorted(labelled(files, classes, *calibration.decide(logits)))
        write_atomically(folder.predictions, as_csv(predictions))
        found: dict[str, Any] = {"evidence": evidence.model_dump(), "warnings": [*remarks, *evidence.warnings]}
        found |= {"adapted_with": config.as_table(), "choice": choice and choice.model_dump()}
        save_weights(folder, predictor, delivered, calibration if calibration != Calibration() else None)
        save_adapted(folder, predictor, adapted.method, config.settings.domains[0], found)
        if choice:
            save_weights(folder.beside_the_delivered(), predictor, other)
    return adapted


def _choose(predictor: Predictor, unadapted: Any, images: Images, start: Start | None, knowledge: Knowledge) -> Choice:
    """If the class shares are known, the unadapted model is corrected for them."""
    before, after = (images.outputs(model).cpu().nan_to_num() for model in (unadapted, predictor.model))
    reason, correction = weigh(features_of(predictor.method, unadapted, images), before, after, start, knowledge)
    choice = Choice.because(reason, corrected=bool(correction.any()))
    if start and choice.corrected:
        unadapted.start_from(start.corrected(correction))
    return choice


def _config_of_the_adapter(predictor: Predictor, data: Path, given: dict[str, Any]) -> Config:
    if fixed := sorted(given.keys() & (_OF_THE_MODEL | {"dataset", "domains", "scenario", "classes"})):
        raise UserError(f"'{fixed[0]}' comes from the finished model, and cannot be set here.")
    given = dict(given)
    settings = predictor.settings.model_dump(by_alias=True)
    reference = given.pop("method", None)
    method = find_method(reference) if reference else adapter_for(predictor.method)
    if not hasattr(method.client, "adapt_alone"):
        usual = adapter_for(predictor.method).name
        raise UserError(f"{method.name} cannot adapt a model without its sources. Use --method {usual}.")
    name = given.get("target") or data.absolute().stem
    ours = {"data": str(data), "target": name, "domains": [name]} | {key: settings[key] for key in _OF_THE_MODEL}
    ours |= {"fall-back": True} | {key: settings[key] for key in ("class-weight", "closed-form-start")}
    config = resolve(Request([ours, given]), lambda _: method)
    refuse_excess(config.settings, config.options)
    return config


def _read_images(predictor: Predictor, config: Config, data: Path) -> tuple[list[Path], np.ndarray, Images, list[str]]:
    """The paths, their hashes and images, and remarks. Neither folders nor the order tell a label."""
    settings = config.settings
    file_index = FileIndex(Reading(**settings.model_dump(include=set(FileSettings.model_fields))))
    found = list(map(str, find_images(file_index, [data])))
    refuse_masks({"": [Item(path, None) for path in found]}, settings)
    pixels, unreadable = pixels_for(settings, found, settings)
    if unreadable and not settings.skip_unreadable:
        raise UserError(f"{name_unreadable(unreadable)}\nMend or remove them, or use --set skip-unreadable=true.")
    paths = [Path(path) for path in found if path not in unreadable]
    if len(paths) < _LEAST_IMAGES:
        raise UserError(f"Adapting needs {_LEAST_IMAGES} images or more. To label fewer, use `fedshift predict`.")
    remarks = remarks_on(file_index, paths, unreadable)

    none = np.zeros(len(paths), dtype=bool)
    corpus = Corpus({"": Domain(pixels, np.full(len(paths), UNLABELLED), none, none)}, predictor.classes, "")
    loader = Loader.for_a_model(config, predictor.backbone, corpus)
    order = np.argsort(pixels.digests, kind="stable")
    return [paths[row] for row in order], pixels.digests[order], loader.images({"": order}, labelled=False), remarks


def _train(predictor: Predictor, config: Config, images: Images) -> Start | None:
    """No gradient reaches the classifier: it is all that remains of the sources' labels.

    Return the closed-form start, if the method has one.
    """
    model, settings = predictor.model, config.settings
    classifier = _classifier_of(model, len(predictor.classes))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and name not in classifier)
    summary = {name: tensor.to(predictor.device) for name, tensor in (predictor.summary or {}).items()}
    with seeded(settings.seed, "adapt alone"):
        client: Any = config.method.client(
            setup=config.setup(predictor.classes),
            turn=Turn(stage="adapt_alone"),
            name=settings.domains[0],
            device=predictor.device,
            model=model,
            data=images,
            held=(0,),
            received={SUMMARY: summary} if summary else {},
            state={},
        )
        client.adapt_alone()
    if not all_finite({WEIGHTS: model.state_dict()}):
        raise RunError("Adaptation diverged, and nothing was written. Lower target-lr, or set clip-norm.")
    return Start.from_record(client.state[CLASS_SUMS]) if CLASS_SUMS in client.state else None


def _classifier_of(model: nn.Module, classes: int) -> set[str]:
    """The names of its weights: those that it declares, or else those of the last layer with an output per class."""
    if declared := declared_axes(model, "class_axes"):
        return set(declared)
    heads = [
        item for item in model.named_modules() if isinstance(item[1], nn.Linear) and item[1].out_features == classes
    ]
    if not heads:
        raise UserError(
            "The model's classifier must stay fixed, but cannot be found. Name its weights in `class_axes`."
        )
    name, head = heads[-1]
    return {key for key, _ in head.named_parameters(name)}


def save_weights(
    folder: RunFolder, predictor: Predictor, model: nn.Module, calibration: Calibration | None = None
) -> None:
    header = ModelHeader(
        classes=predictor.classes, architecture=predictor.backbone.architecture, calibration=calibration
    )
    save_model(folder.model, model.state_dict(), header)


def save_adapted(folder: RunFolder, predictor: Predictor, method: str, site: str, found: dict[str, Any]) -> None:
    """The folder keeps the run's own config, from which its network is built. `found` goes into its results."""
    source = predictor.folder
    for file in filter(Path.exists, (source.frozen, source.summary, source.trained)):
        shutil.copyfile(file, folder.path / file.name)
    event = Event(action="adapted", run=folder.path.name, method=method, versions=[VERSION], domains=[site])
    results = predictor.settings.model_dump(include={"dataset", "preset", "backbone", "seed"})
    results |= {"status": "completed", "method": method, "scenario": Adaptation.name, "target": site}
    results |= {"domains": list(dict.fromkeys([*predictor.settings.domains, site])), "classes": predictor.classes}
    results["history"] = [each.model_dump() for each in (*history_of(source.path), event)]
    write_results(folder.path, results | found)
    folder.write_config(read_run_config(source.path))
