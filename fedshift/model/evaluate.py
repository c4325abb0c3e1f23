"""Scoring a finished model on labelled images: by domain or by any column, by group, and image by image."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedshift.common.config.reading import FileSettings, Reading
from fedshift.common.errors import UserError
from fedshift.common.evaluation.by_group import Cases, Groups, positive_for
from fedshift.common.evaluation.counts import Counts, add_to
from fedshift.common.evaluation.metrics import evaluation_of
from fedshift.common.names import match_domain, number_key
from fedshift.common.results.results_file import history_of
from fedshift.common.results.scores import Evaluation
from fedshift.common.text import shown
from fedshift.datasets.images.frames import file_and_frame
from fedshift.datasets.reading import file_types
from fedshift.datasets.reading.file_index import FileIndex
from fedshift.datasets.tables.manifest import column_by_image
from fedshift.model.held_out import EvaluationSettings, HeldOut, held_out
from fedshift.model.predict import Predictor

_MOST_VALUES = 100
_EMPTY = "(empty)"


class Outcome(NamedTuple):
    """Of one image or one group."""

    name: str  # its path, or the group's name
    domain: str
    group: str
    label: str
    prediction: str
    probabilities: dict[str, float]


@dataclass
class Scored:
    images: HeldOut
    cases: dict[str, Cases]  # by domain

    @property
    def remarks(self) -> list[str]:
        return self.images.remarks

    @property
    def positive_class(self) -> str | None:
        predictor = self.images.predictor
        positive = positive_for(predictor.calibration, predictor.settings, predictor.classes)
        return None if positive is None else predictor.classes[positive]

    @cached_property
    def evaluation(self) -> Evaluation:
        return self._scores({name: np.full(len(each.labels), name) for name, each in self.cases.items()})

    def by_column(self, column: str, files: FileSettings) -> Evaluation:
        """Its `per_domain` has the column's values. A group counts once under each value that its images have."""
        table = self.images.dataset.data
        if table.suffix.lower() not in file_types.TABLES:
            raise UserError(f"--by needs a manifest, and {shown(table)} is none. Give one with --data.")
        reading = Reading(**files.model_dump(include=set(FileSettings.model_fields)))
        cells = column_by_image(FileIndex(reading), table, column)
        spelt = {number_key(cell): cell for cell in reversed(cells.values())}
        if len(spelt) > _MOST_VALUES:
            raise UserError(f"The column '{shown(column)}' has {len(spelt)} values, and the limit is {_MOST_VALUES}.")
        values = {}
        for name in self.cases:
            paths = [file_and_frame(item.path)[0] for item in self.images.items(name)]
            values[name] = np.array([spelt[number_key(cells[path])] or _EMPTY for path in paths])
        evaluation = self._scores(values)
        evaluation.overall = self.evaluation.overall
        if evaluation.by_group and self.evaluation.by_group:
            evaluation.by_group.overall = self.evaluation.by_group.overall
        return evaluation

    def _scores(self, values: dict[str, np.ndarray]) -> Evaluation:
        classes = self.images.predictor.classes
        of_images: dict[str, Counts] = {}
        of_groups: dict[str, Counts] = {}
        for name, cases in self.cases.items():
            for value in np.unique(values[name]).tolist():
                part = cases.subset(values[name] == value)
                add_to(of_images, value, part.counts())
                if self.images.has_groups:
                    add_to(of_groups, value, self._by_group(part).counts())
        evaluation = evaluation_of(classes, of_images)
        evaluation.by_image = self.images.by_image
        evaluation.by_group = evaluation_of(classes, of_groups) if of_groups else None
        return evaluation

    def _by_group(self, cases: Cases) -> Cases:
        return cases.by_group(self.images.predictor.settings, self.images.predictor.classes)

    def outcomes(self, per_group: bool = False) -> list[Outcome]:
        """An image without a group is one of its own."""
        classes = self.images.predictor.classes
        found = []
        for domain, cases in self.cases.items():
            items = self.images.items(domain)
            if per_group:
                first = np.unique(Groups.of(cases.units).member, return_index=True)[1]
                items, cases = [items[place] for place in first], self._by_group(cases)
            for item, label, predicted, row in zip(
                items, cases.labels, cases.predicted, cases.probabilities, strict=True
            ):
                name = item.group if per_group and item.group else item.path
                by_class = dict(zip(classes, row.tolist(), strict=True))
                found.append(Outcome(name, domain, item.group or "", classes[label], classes[predicted], by_class))
        return found


def score(
    run: Path,
    data: Path | None,
    given: EvaluationSettings,
    device: str = "auto",
    site: str | None = None,
    split: str | None = None,
    task: int | None = None,
) -> Scored:
    """On images that the model has not trained on. Without a `site`, a domain is scored as the site of its name."""
    predictor = Predictor(run, device, site, any_site=site is None, task=task)
    images = held_out(predictor, data, given, split)
    cases = {}
    for name in images.rows:
        cases[name] = images.cases(name, as_its_site=site is None)
        if site is None and predictor.sites:
            images.remarks += _whose_model(predictor, name)
    if data is None and (history := history_of(run)) and history[-1].action == "set a threshold":
        images.remarks.append("If these images set the threshold, their sensitivity is no test of its promise.")
    return Scored(images, cases)


def _whose_model(predictor: Predictor, domain: str) -> list[str]:
    if match_domain(domain, predictor.sites):
        return [f"'{domain}' is scored with that site's own head."] if predictor.head_file else []
    return [f"The run has no weights of a site '{domain}', so it is scored as an unseen site. --site names another's."]
