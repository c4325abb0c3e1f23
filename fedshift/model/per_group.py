"""From the labels of images to one for each group, such as a patient."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedshift.common.evaluation.by_group import Groups
from fedshift.common.evaluation.calibration import Calibration
from fedshift.common.results.predictions import GroupPrediction
from fedshift.common.text import counted
from fedshift.model.predict import Labelling


class GroupLabelling(NamedTuple):
    predictions: list[GroupPrediction]
    probabilities: dict[str, list[float]]  # by class
    remarks: list[str]
    distances: list[float]  # of each group's least familiar image, if they were asked for


def per_group(images: Labelling, names: Mapping[Path, str], calibration: Calibration) -> GroupLabelling:
    """An image that `names` lacks is a group of its own."""
    paths = [prediction.path for prediction in images.predictions]
    groups = Groups.of(np.array([names.get(path, str(path)) for path in paths]))
    classes = list(images.probabilities)
    probabilities = groups.probabilities(np.array(list(images.probabilities.values())).T)
    rows = zip(groups.names, groups.sizes, calibration.labels(probabilities), probabilities, strict=True)
    predictions = [GroupPrediction(str(name), int(size), classes[k], float(row[k])) for name, size, k, row in rows]

    distances = np.full(len(predictions) if images.distances else 0, -np.inf)
    if images.distances:
        np.maximum.at(distances, groups.member, images.distances)
    remarks = list(images.remarks)
    if alone := sum(path not in names for path in paths):
        remarks.append(f"No group was found for {counted(alone, 'image')}. Each has a row of its own, under its path.")
    by_class = dict(zip(classes, probabilities.T.tolist(), strict=True))
    return GroupLabelling(predictions, by_class, remarks, distances.tolist())
