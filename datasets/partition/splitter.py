"""Which of a labelled domain's images are trained on, which are scored, and which calibrate the model."""

from collections import defaultdict

import numpy as np

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.training.seeds import generator
from fedshift.datasets.partition.clients import Split
from fedshift.datasets.partition.domain import Domain
from fedshift.datasets.partition.splits import deal_groups, hold_out


class Splitter:
    """A group keeps its side in all the domains that one Splitter divides. An earlier domain decides it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._placed: dict[str, dict[int, int]] = defaultdict(dict)

    def split(self, name: str, domain: Domain) -> Split:
        """With `validation`, the test rows are not used. The domain's own validation images are never trained on."""
        settings = self._settings
        train, scored = self.test_split(name, domain)
        own = np.flatnonzero(domain.validation) if not settings.folds else train[:0]
        if settings.validation and len(own):
            scored = own
            own = own[:0]
        elif settings.validation:
            train, scored = self._hold_out(name, domain, train, "validation", settings.validation, settings.seed)
        train, calibration = self.calibration_split(name, domain, train, own)
        return Split(train, scored, calibration)

    def test_split(self, name: str, domain: Domain) -> tuple[np.ndarray, np.ndarray]:
        """It does not follow the run's seed: validation images of one seed would then be test images of another."""
        settings = self._settings
        if settings.folds:
            is_test = self.folds_of(name, domain, settings.folds) == settings.fold - 1
            return np.flatnonzero(~is_test), np.flatnonzero(is_test)
        train = np.flatnonzero(domain.train)
        test = np.flatnonzero(domain.test)
        if len(test):
            return train, test
        return self._hold_out(name, domain, train, "test", settings.test_fraction, settings.split_seed)

    def calibration_split(
        self, name: str, domain: Domain, train: np.ndarray, own: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`own` are validation images of the domain's own that serve nothing else."""
        settings = self._settings
        if not settings.calibration:
            return train, train[:0]
        if len(own):
            return train, own
        return self._hold_out(name, domain, train, "calibration", settings.calibration, settings.seed)

    def _hold_out(
        self, name: str, domain: Domain, rows: np.ndarray, purpose: str, fraction: float, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        if self._settings.epsilon:
            is_held = domain.hash_draws(seed, purpose)[rows] < fraction
            return rows[~is_held], rows[is_held]
        rng = generator(seed, purpose, name)
        if domain.together is None or not len(rows):
            return hold_out(rows, domain.strata, fraction, rng)
        _require_groups(name, domain.together[rows], 2)
        shares = np.array([1 - fraction, fraction])
        kept, held = deal_groups(rows, domain.strata, domain.together, shares, rng, self._placed[purpose])
        return kept, held

    def folds_of(self, name: str, domain: Domain, count: int) -> np.ndarray:
        """The fold of each row, counted from 0."""
        rows = np.arange(len(domain.labels))
        groups = domain.group_of(rows)
        _require_groups(name, groups, count)
        if self._settings.epsilon:
            return (count * domain.hash_draws(self._settings.split_seed, "folds")).astype(np.int64)
        rng = generator(self._settings.split_seed, "folds", name)
        folds = np.empty_like(rows)
        for fold, members in enumerate(
            deal_groups(rows, domain.strata, groups, np.ones(count), rng, self._placed["folds"])
        ):
            folds[members] = fold
        return folds


def _require_groups(name: str, groups: np.ndarray, parts: int) -> None:
    if (count := len(np.unique(groups))) < parts:
        raise UserError(
            f"The domain '{name}' cannot be cut into {parts} parts: it has only {count} group(s) of images for that. "
            "If its groups are not patients or lesions, use --set group-by=none."
        )
