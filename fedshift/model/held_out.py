"""Labelled images that a finished model has not learnt from: the run's own test split, or any others."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedshift.client_app.loading.loader import Loader
from fedshift.common.config.catalogue import OWN_DATA
from fedshift.common.config.reading import FileSettings, Reading
from fedshift.common.errors import UserError, suggest
from fedshift.common.evaluation.by_group import Cases
from fedshift.common.names import agree, match_domain
from fedshift.common.results.results_file import RESULTS_FILE, load_results
from fedshift.common.results.trained_images import Hashes, load_trained
from fedshift.common.text import counted, shown
from fedshift.datasets.audit.non_samples import refuse_masks
from fedshift.datasets.images.decode import name_unreadable
from fedshift.datasets.partition.clients import Rows
from fedshift.datasets.partition.corpus import Corpus, decode_domains, is_by_image
from fedshift.datasets.partition.domain import Domain
from fedshift.datasets.partition.simulated_data import SimulatedData
from fedshift.datasets.reading import file_types
from fedshift.datasets.reading.dataset import Dataset, read_dataset
from fedshift.datasets.reading.items import Item
from fedshift.datasets.reading.listing import StoredListing
from fedshift.model.predict import Predictor

_INCLUDE_THEM = "To score those too, which flatters the model, use --set include-trained=true."


class EvaluationSettings(FileSettings):
    """What `evaluate` and `threshold` take, besides how to read files."""

    include_trained: bool = False
    accept_code: str | None = None


@dataclass
class HeldOut:
    predictor: Predictor
    dataset: Dataset  # It has an item for each row of the domains.
    domains: dict[str, Domain]
    rows: Rows
    by_image: list[str]  # the domains whose patients are not known
    remarks: list[str]  # The first says which images these are.

    @property
    def has_groups(self) -> bool:
        return any(self.domains[name].groups is not None for name in self.rows)

    def items(self, name: str) -> list[Item]:
        return [self.dataset.domains[name][row] for row in self.rows[name]]

    def cases(self, name: str, as_its_site: bool, own_head: bool = True) -> Cases:
        """Frozen blocks are computed as in the run, so that its own images get its own scores."""
        predictor = self.predictor
        here = predictor.settings.model_copy(update={"device": predictor.device.type})
        corpus = Corpus(self.domains, predictor.classes, None)
        loader = Loader.for_a_model(replace(predictor.config, settings=here), predictor.backbone, corpus)
        rows = self.rows[name]
        images = loader.images({name: rows}, labelled=False)
        if as_its_site and match_domain(name, predictor.sites):
            predictor.use_site(name)
        elif as_its_site and predictor.sites:
            predictor.use_unseen_site(images)
        if not own_head:
            predictor.use_the_shared_head()
        probabilities, _ = predictor.calibration.decide(images.outputs(predictor.classifier).nan_to_num())
        return Cases(
            probabilities, self.domains[name].labels[rows], self.domains[name].units(rows), predictor.calibration
        )


def held_out(predictor: Predictor, data: Path | None, given: EvaluationSettings, split: str | None) -> HeldOut:
    _refuse_changed_code(predictor, given.accept_code)
    if data is None:
        return _own_test_split(predictor, split)
    dataset, reading = read_labelled(predictor, data, given)
    remarks = list(dataset.notes)
    if split:
        _keep_split(dataset, split)
    elif not predictor.folder.trained.exists():
        remarks += _warn_of_training_images(predictor.folder.path, dataset)
    domains, skipped = decode_domains(dataset, class_ids(dataset, predictor.classes), reading, predictor.settings)
    is_asked_for = given.include_trained or split == "train"
    rows = _rows_to_score(domains, {} if is_asked_for else load_trained(predictor.folder.trained))
    if left_out := sum(len(domain.labels) for domain in domains.values()) - sum(map(len, rows.values())):
        if not rows:
            raise UserError(f"The model was trained on every one of these images. {_INCLUDE_THEM}")
        remarks.append(f"Left out {counted(left_out, 'image')} that the model was trained on. {_INCLUDE_THEM}")
    remarks += [name_unreadable(skipped) if skipped else "", dataset.passed_over.describe()]
    read = dataset.describe(agree(dataset.labels).classes)
    as_read = predictor.settings.model_copy(update={"group_by": reading.group_by, "dataset": OWN_DATA})
    by_image = [name for name in rows if is_by_image(domains[name], as_read)]
    return HeldOut(predictor, dataset, domains, rows, by_image, [read, *filter(None, remarks)])


def _own_test_split(predictor: Predictor, split: str | None) -> HeldOut:
    folder = predictor.folder
    settings = predictor.settings
    if split not in (None, "test"):
        raise UserError(f"For the split '{split}', give the images with --data.")
    if settings.deployed or (listing := StoredListing.read(folder.listing)) is None:
        raise UserError(
            f"{folder.path} does not know where its test images are, so give --data. "
            "At a real site, give the site's own images: those that the model was trained on are left out."
        )
    data = SimulatedData(settings, folder.listing)
    domains = data.corpus.domains
    in_use = {name: [row for row in listing.rows if row.domain == name and row.pixels] for name in domains}
    rows = {name: np.flatnonzero(["score" in row.used_to for row in each]) for name, each in in_use.items()}
    if not (rows := {name: part for name, part in rows.items() if len(part)}):
        raise UserError(f"The run in {folder.path} has no test images of its own, so give --data.")
    by_image = [name for name in rows if is_by_image(domains[name], settings)]
    read = f"These are the {counted(sum(map(len, rows.values())), 'image')} that the run itself held out and scored."
    return HeldOut(predictor, data.kept, domains, rows, by_image, [read])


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
