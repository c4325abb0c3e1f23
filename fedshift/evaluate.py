"""Scoring a finished model on labelled images."""

from pathlib import Path

import numpy as np
from torch import Tensor

from fedshift.common.config.reading import FileSettings, Reading
from fedshift.common.errors import UserError, suggest
from fedshift.common.names import agree, match_domain
from fedshift.common.record.results import RESULTS_FILE, load_results
from fedshift.common.record.scores import Evaluation
from fedshift.common.scores.counts import count
from fedshift.common.scores.metrics import evaluation_of
from fedshift.common.text import shown
from fedshift.common.training.images import Images
from fedshift.common.training.pixels import stored_side
from fedshift.datasets import formats
from fedshift.datasets.corpus import Domain, decode_domains
from fedshift.datasets.decode import name_unreadable
from fedshift.datasets.sources import Dataset, read_dataset
from fedshift.datasets.suspects import warn_of_masks
from fedshift.predict import Predictor


def evaluate(
    run: Path, data: Path, files: FileSettings, device: str = "auto", site: str | None = None, split: str | None = None
) -> tuple[Evaluation, list[str]]:
    """The scores on all the images, or on one `split` of them, and what the user should know of the data."""
    predictor = Predictor(run, device, site, any_site=site is None)
    settings = predictor.settings
    reading = Reading(**files.model_dump(), fit=settings.fit, pixel_rule=settings.pixel_rule)
    dataset = read_dataset(data, reading)
    dataset.require_every_class()
    remarks = [*dataset.notes, *warn_of_masks(dataset.domains)]
    if split:
        _keep_split(dataset, split)
    else:
        remarks += _warn_of_training_images(run, dataset)
    side = stored_side(settings.image_size, settings.augment)
    domains, skipped = decode_domains(dataset, _class_ids(dataset, predictor.classes), reading, side)

    counts = {}
    for name, domain in domains.items():
        images = _images(predictor, domain)
        rows = np.arange(len(domain.labels))
        if predictor.local and site is None:
            remarks += _use_own_weights(predictor, name, images)
        decided = predictor.calibration.decide(images.outputs(predictor.model))
        counts[name] = count(*decided, domain.labels, domain.units(rows))
    remarks += [name_unreadable(skipped) if skipped else "", dataset.passed_over.describe()]
    read = dataset.describe(agree(dataset.labels).classes)
    return evaluation_of(predictor.classes, counts), [read, *filter(None, remarks)]


def _keep_split(dataset: Dataset, split: str) -> None:
    for name in list(dataset.domains):
        if not dataset.keep(name, lambda item: item.split == split, formats.OTHER_SPLIT):
            del dataset.domains[name]
    if not dataset.domains:
        raise UserError(f"{shown(dataset.data)} has no images in the split '{split}'.")


def _warn_of_training_images(run: Path, dataset: Dataset) -> list[str]:
    if len({item.split for items in dataset.domains.values() for item in items}) > 1:
        return ["All splits are scored together. For the test images alone, add --split test."]
    if (run / RESULTS_FILE).exists() and load_results(run).fingerprints.get("listing") == dataset.fingerprint():
        return ["These are the files that the model was trained on, which flatters the scores."]
    return []


def _class_ids(dataset: Dataset, classes: tuple[str, ...]) -> dict[str, int]:
    spellings = agree(dataset.labels, fixed=classes).spellings
    for item in (item for items in dataset.domains.values() for item in items):
        if item.label is None:
            raise UserError(f"{shown(item.path)} has no label. To label such images, use `fedshift predict`.")
        if item.label not in spellings:
            hint = f"{suggest(item.label, classes)} To leave it out, use --set ignore={item.label}."
            raise UserError(f"The model has no class '{item.label}'. {hint}")
    return {name: classes.index(common) for name, common in spellings.items()}


def _images(predictor: Predictor, domain: Domain) -> Images:
    def load(index: Tensor, augmented: bool) -> Tensor:
        return predictor.prepare(domain.pixels.take(index.numpy()))

    return Images(load, len(domain.labels), None)


def _use_own_weights(predictor: Predictor, domain: str, images: Images) -> list[str]:
    if match_domain(domain, predictor.folder.sites_with_weights()):
        predictor.use_site(domain)
        return []
    predictor.use_unseen_site(images)
    return [f"The run has no weights of a site '{domain}', so it is scored as an unseen site. --site names another's."]
