"""A record is a named group of tensors. These are the names that fedshift uses itself, and checks of any record."""

import math
from collections.abc import Mapping

from torch import Tensor

Tensors = dict[str, Tensor]

WEIGHTS = "weights"
START = "start"  # the weights before adaptation
SUMMARY = "summary"  # sums of the training images' features
CLASS_SUMS = "class-sums"  # the same by class, from which the closed-form start is solved
CHOICE = "choice"  # a target's, between the adapted model and the start
FEDERATED = "federated"  # in a comparison, the shared head for each fold
EVIDENCE = "evidence"  # what a target can tell without labels
FIGURES = "figures"  # in a config record, a real site's own scores
RESERVED = frozenset({"config", "metrics"})  # the names of the records in a message that are not tensors
WITHHELD = "withheld"  # The only metric of a client that has too few images to answer: their number.
LEFT_OUT = "left-out"  # A metric: the images whose classes have too few patients at a real site.
BY_GROUP = "by-group"  # The stage in which clients send counts of their scored groups.
CALIBRATE = "calibrate"  # The stage in which clients send counts of their calibration images.


def all_finite(records: Mapping[str, Tensors]) -> bool:
    """NaN and infinity show in a tensor's sum, which is quick to take. A sum of finite values may overflow, though."""
    tensors = (tensor for record in records.values() for tensor in record.values())
    return all(math.isfinite(abs(tensor.sum().item())) or bool(tensor.isfinite().all()) for tensor in tensors)


def mismatch(tensors: Tensors, template: Tensors) -> str | None:
    """Say how `tensors` differ from `template` in names, shapes or dtypes, if they do."""
    if odd := tensors.keys() ^ template.keys():
        return f"'{min(odd)}' is {'unexpected' if min(odd) in tensors else 'missing'}"
    for name, tensor in tensors.items():
        if (tensor.dtype, tensor.shape) != (template[name].dtype, template[name].shape):
            found, wanted = (f"{each.dtype} {tuple(each.shape)}" for each in (tensor, template[name]))
            return f"'{name}' is {found}, not {wanted}"
    return None
