"""The Gaussian mechanism. dp-accounting calibrates it, and OpenDP draws the noise from the system's entropy."""

import math
from functools import cache

import numpy as np
import torch

from fedshift.common.config.settings import Settings
from fedshift.common.protocol.records import Tensors
from fedshift.common.scenarios import find_scenario

GRID = 2**32  # Values and noise are whole multiples of one over this, so no pattern of rounding can leak.
_SLACK = 1.001  # It covers the rounding of the sums, and of each value to the grid.


@cache
def multiplier(epsilon: float, delta: float) -> float:
    """The noise's standard deviation for a sensitivity of one, by the analytic Gaussian mechanism."""
    from dp_accounting import get_sigma_gaussian

    return float(get_sigma_gaussian(epsilon, delta))


def epsilon_of(cost: float, delta: float) -> float:
    """`cost` is the sum of 1 / multiplier² over some releases. Together they are as private as one Gaussian."""
    from dp_accounting import get_epsilon_gaussian

    return float(get_epsilon_gaussian(1 / math.sqrt(cost), delta)) if cost else 0.0


def release_cost(settings: Settings) -> float:
    """Of one sum with all its noise. A group may be in the sum of every task, and an image only in one."""
    assert settings.epsilon
    tasks = len(find_scenario(settings.scenario).task_domains(settings)) or 1
    return 1 / multiplier(settings.epsilon, settings.delta) ** 2 / (tasks if settings.privacy_unit == "group" else 1)


def deviation(settings: Settings, sensitivity: float, sharers: int) -> float:
    """What one client adds to each value, so that any `sharers` of them add the whole noise."""
    return _SLACK * sensitivity / math.sqrt(release_cost(settings) * sharers)


def with_noise(record: Tensors, standard_deviation: float) -> Tensors:
    from opendp import domains, measurements, metrics, mod

    mod.enable_features("contrib")
    whole_numbers = domains.vector_domain(domains.atom_domain(T="i64"))
    mechanism = measurements.make_gaussian(whole_numbers, metrics.l2_distance(T="f64"), standard_deviation * GRID)
    noisy = {}
    for name, tensor in record.items():
        exact = (tensor.detach().cpu().double() * GRID).round().long().flatten().numpy()
        noisy[name] = torch.from_numpy(np.asarray(mechanism(exact), dtype=np.float64) / GRID).reshape(tensor.shape)
    return noisy
