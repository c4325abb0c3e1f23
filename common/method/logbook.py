"""The numbers that a method logs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from fedshift.common.errors import UserError

PREFIX = "log/"  # of their names among a reply's metrics
_MOST_NAMES = 100


class Logbook:
    """It keeps tensors as they are until the end, so that a GPU need not be waited for."""

    def __init__(self) -> None:
        self._values = defaultdict[str, list[Tensor]](list)

    def add(self, values: Mapping[str, float | Tensor]) -> None:
        for name, value in values.items():
            if not isinstance(value, int | float | Tensor) or torch.as_tensor(value).numel() != 1:
                raise UserError(f"`log` takes single numbers, but '{name}' is something else.")
            self._values[name].append(torch.as_tensor(value).detach())
        if len(self._values) > _MOST_NAMES:
            raise UserError(f"`log` takes at most {_MOST_NAMES} names in a round.")

    def means(self) -> dict[str, float]:
        """One that is not finite is left out."""
        means = {name: sum(map(float, values)) / len(values) for name, values in self._values.items()}
        return {name: mean for name, mean in means.items() if math.isfinite(mean)}


def mean_of_clients(metrics: Iterable[Mapping[str, object]]) -> dict[str, float]:
    """From each reply's metrics. Whatever is not a logged number is passed over."""
    logged = defaultdict[str, list[float]](list)
    for each in metrics:
        for key, value in each.items():
            if key.startswith(PREFIX) and isinstance(value, float) and math.isfinite(value):
                logged[key.removeprefix(PREFIX)].append(value)
    return {name: sum(value / len(logged[name]) for value in logged[name]) for name in sorted(logged)[:_MOST_NAMES]}
