"""Which of a labelled domain's images are trained on, and which are scored."""

import numpy as np

from fedshift.common.config.settings import Settings
from fedshift.common.training.seeds import generator
from fedshift.datasets.corpus import Domain
from fedshift.datasets.population import Split
from fedshift.datasets.splits import hold_out


def split(name: str, domain: Domain, settings: Settings) -> Split:
    """The rows to train on and the rows to score. With `validation`, the test rows are in neither.

    The domain's own validation images are never trained on. Where it has some, `validation` cuts no others.
    """
    train, scored = np.flatnonzero(domain.train), np.flatnonzero(domain.test)
    if not len(scored):
        # Not the run's seed: validation images of one seed would then be test images of another.
        rng = generator(settings.split_seed, "test", name)
        train, scored = hold_out(train, domain.labels, settings.test_fraction, rng)
    if settings.validation and domain.validation.any():
        return train, np.flatnonzero(domain.validation)
    if settings.validation:
        return hold_out(train, domain.labels, settings.validation, generator(settings.seed, "validation", name))
    return train, scored
