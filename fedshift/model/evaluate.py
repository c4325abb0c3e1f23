"""Scoring a finished model on labelled images."""

from pathlib import Path

import numpy as np
from torch import Tensor

from fedshift.common.config.catalogue import OWN_DATA
from fedshift.common.config.reading import FileSettings, Reading
from fedshift.common.errors import UserError, suggest
from fedshift.common.evaluation.counts import count
from fedshift.common.evaluation.metrics import evaluation_of
from fedshift.common.names import agree, match_domain
from fedshift.common.results.results_file import RESULTS_FILE, load_results
from fedshift.common.results.scores import Evaluation
from fedshift.common.results.trained_images import Hashes, load_trained
from fedshift.common.text import counted, shown
from fedshift.common.training.images import Images
from fedshift.datasets.audit.non_samples import refuse_masks
from fedshift.datasets.images.decode import name_unreadable
from fedshift.datasets.partition.corpus import decode_domains, is_by_image
from fedshift.datasets.partition.domain import Domain
from fedshift.datasets.reading import file_types
from fedshift.datasets.reading.dataset import Dataset, read_dataset
from fedshift.model.predict import Predictor

_INCLUDE_THEM = "To score those too, which flatters the model, use --set include-trained=true."


class EvaluationSettings(FileSettings):
    """What `evaluate` takes, besides how to read files."""

    include_trained: bool = False
    accept_code: str | None = None


def evaluate(
    run: Path,
    data: Path,
    given: EvaluationSettings,
    device: str = "auto",
    site: str | None = None,
    split: str | None = None,
    task: int | None = None,
) -> tuple[Evaluation, list[str]]:
    """The scores on the images that the model has not trained on, and what the user should know of the data."""
    predictor = Predictor(run, device, site, any_site=site is None, task=task)
    _refuse_changed_code(predictor, given.accept_code)
    settings = predictor.settings
    dataset, reading = read_labelled(predictor, data, given)
    remarks = list(dataset.notes)
    if split:
        _keep_split(dataset, split)
    elif not predictor.folder.trained.exists():
        remarks += _warn_of_training_images(run, dataset)
    domains, skipped = decode_domains(dataset, class_ids(dataset, predictor.classes), reading, settings)

    is_asked_for = given.include_trained or split == "train"
    scored = _rows_to_score(domains, {} if is_asked_for else load_trained(predictor.folder.trained))
    if left_out := sum(len(domain.labels) for domain in domains.values()) - sum(map(len, scored.values())):
        if not scored:
            raise UserError(f"The model was trained on every one of these images. {_INCLUDE_THEM}")
        remarks.append(f"Left out {counted(left_out, 'image')} that the model was trained on. {_INCLUDE_THEM}")

    counts = {}
    for name, rows in scored.items():
        domain = domains[name]
        images = _images(predictor, domain, rows)
        if site is None and (predictor.local or predictor.folder.sites_with_heads()):
            remarks += _use_own_weights(predictor, name, images)
        decided = predictor.calibration.decide(images.outputs(predictor.classifier))
        counts[name] = count(*decided, domain.labels[rows], domain.units(rows))
    remarks += [name_unreadable(skipped) if skipped else "", dataset.passed_over.describe()]
    read = dataset.describe(agree(dataset.labels).classes)
    as_read = settings.model_copy(update={"group_by": reading.group_by, "dataset": OWN_DATA})
    by_image = [name for name in counts if is_by_image(domains[name], as_read)]
    evaluation = evaluation_of(predictor.classes, counts).model_copy(update={"by_image": by_image})
    return evaluation, [read, *filter(None, remarks)]


def read_labelled(predictor: Predictor, data: Path, given: FileSettings) -> tuple[Dataset, Reading]:
    """The files, and how the model wants their pixels."""
    files = given.model_dump(include=set(FileSettings.model_fields))
    reading = Reading(**files, fit=predictor.settings.fit, pixel_rule=predictor.settings.pixel_rule)
    dataset = read_dataset(data, reading)
    dataset.require_every_class()
    refuse_masks(dataset.domains, reading)
    return dataset, reading


def _refuse_changed_code(predictor: Predictor, accepted: str | None) -> None:
    folder = predictor.folder.path
    stored = load_results(folder).fingerprints.get("code", "") if (folder / RESULTS_FILE).exists() else ""
    if stored and (now := predictor.config.code_hash()) not in (stored.rpartition("+")[2], accepted):
        raise UserError(
            "The code of the method or the backbone has changed since this model was trained. "
            f"Restore it, or score the model all the same with --set accept-code={now}"
        )


def _rows_to_score(domains: dict[str, Domain], trained: Hashes) -> dict[str, np.ndarray]:
    """An image is known by its content, whatever its name and its domain are now."""
    known = np.array([each for hashes in trained.values() for each in hashes], dtype=np.uint64)
    unseen = {name: np.flatnonzero(~np.isin(domain.pixels.digests, known)) for name, domain in domains.items()}
    return {name: rows for name, rows in unseen.items() if len(rows)}


def _keep_split(dataset: Dataset, split: str) -> None:
    for name in list(dataset.domains):
        if not dataset.keep(name, lambda item: item.split == split, file_types.OTHER_SPLIT):
            del dataset.domains[name]
    if not dataset.domains:
        raise UserError(f"{shown(dataset.data)} has no images in the split '{split}'.")


def _warn_of_training_images(run: Path, dataset: Dataset) -> list[str]:
    """For a folder that does not know its training images, such as that of a deployment's server."""
    if len({item.split for items in dataset.domains.values() for item in items}) > 1:
        return ["All splits are scored together. For the test images alone, add --split test."]
    if (run / RESULTS_FILE).exists() and load_results(run).fingerprints.get("listing") == dataset.fingerprint():
        return ["These are the files that the model was trained on, which flatters the scores."]
    return []


def class_ids(dataset: Dataset, classes: tuple[str, ...]) -> dict[str, int]:
    spellings = agree(dataset.labels, fixed=classes).spellings
    for item in (item for items in dataset.domains.values() for item in items):
        if item.label is None:
            raise UserError(f"{shown(item.path)} has no label. To label such images, use `fedshift predict`.")
        if item.label not in spellings:
            hint = f"{suggest(item.label, classes)} To leave it out, use --set ignore={item.label}."
            raise UserError(f"The model has no class '{item.label}'. {hint}")
    return {name: classes.index(common) for name, common in spellings.items()}


def _images(predictor: Predictor, domain: Domain, rows: np.ndarray) -> Images:
    def load(index: Tensor, augmented: bool) -> Tensor:
        return predictor.prepare(domain.pixels.take(rows[index.numpy()]))

    return Images(load, len(rows), None)


def _use_own_weights(predictor: Predictor, domain: str, images: Images) -> list[str]:
    own = predictor.folder.sites_with_weights() if predictor.local else predictor.folder.sites_with_heads()
    if match_domain(domain, own):
        predictor.use_site(domain)
        return [f"'{domain}' is scored with that site's own head."] if predictor.head_file else []
    predictor.use_unseen_site(images)
    return [f"The run has no weights of a site '{domain}', so it is scored as an unseen site. --site names another's."]
