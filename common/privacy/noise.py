"""The Gaussian mechanism. dp-accounting calibrates it, and OpenDP draws the noise from the system's entropy."""

import math
from functools import cache

import numpy as np
import torch

from fedshift.common.config.settings import Settings
from fedshift.common.method import Stage
from fedshift.common.method.traffic import NEW_IMAGES_ONLY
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


def tasks_of(settings: Settings) -> list[int]:
    """Those that the run trains."""
    return list(find_scenario(settings.scenario).task_domains(settings)) or [0]


def releases_per_task(settings: Settings, stage: Stage) -> int:
    return settings.rounds if stage.every_round else 1


def release_cost(settings: Settings, stage: Stage) -> float:
    """Of one of the stage's sums with all its noise. Only an image among the arrivals is in no other task's sums."""
    assert settings.epsilon
    is_in_one_task = settings.privacy_unit != "group" and stage.to in NEW_IMAGES_ONLY
    tasks = 1 if is_in_one_task else len(tasks_of(settings))
    whole = 1 / multiplier(settings.epsilon, settings.delta) ** 2
    return whole / tasks * stage.budget / releases_per_task(settings, stage)


def deviation(settings: Settings, stage: Stage, sharers: int) -> float:
    """What one client adds to each value of the stage's sum, so that any `sharers` of them add the whole noise."""
    (sent,) = stage.returns.values()
    assert sent.sensitivity  # check_privacy has seen to both.
    return _SLACK * sent.sensitivity / math.sqrt(release_cost(settings, stage) * sharers)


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
