"""How much of its scores a client lets out: all in a simulation, and at a real site nothing that shows one image."""

from dataclasses import dataclass
from functools import reduce
from operator import add

from torch import Tensor

from fedshift.client_app.runtime.base import ClientRuntime
from fedshift.common.evaluation.coarse import PATIENTS_PER_BIN, coarsened
from fedshift.common.evaluation.count_records import kind_of_counts
from fedshift.common.evaluation.counts import UNIT, Counts
from fedshift.common.evaluation.metrics import AnyCounts, scores_of
from fedshift.common.results.scores import OwnFigures, Scores

_LOSS_STEP = UNIT // 16
_FINER_FOR_A_THRESHOLD = 4


@dataclass
class OutgoingScores:
    site: ClientRuntime
    calibrates: bool

    @property
    def kind(self) -> type[AnyCounts]:
        return kind_of_counts(self.site.config.settings)

    def counts(self, counts: Counts, sites: int = 1) -> AnyCounts:
        """In a masked sum over several `sites`, the others' patients fill the bins too."""
        if self.kind is Counts:
            return counts
        bins = counts.groups[-1] / PATIENTS_PER_BIN * (sites + 1) / 2
        return coarsened(counts, bins * (_FINER_FOR_A_THRESHOLD if self.calibrates else 1), self.site.policy.min_cell)

    def losses(self, losses: Tensor) -> Tensor:
        return losses if self.kind is Counts else losses // _LOSS_STEP * _LOSS_STEP

    def figures(self, by_domain: dict[str, Counts]) -> OwnFigures:
        per_domain = {name: self.scores(counts) for name, counts in by_domain.items()}
        return OwnFigures(site=self.scores(reduce(add, by_domain.values())), per_domain=per_domain)

    def scores(self, counts: Counts) -> Scores:
        """A class with too few patients gets no figures of its own. It still counts in those over all classes."""
        scores = scores_of(self.counts(counts), self.site.corpus.classes)
        images = counts.images_by_class.tolist()
        for place, name in enumerate(self.site.corpus.classes):
            if 0 < counts.groups[place] < self.site.policy.min_cell:
                scores.without_the_sensitivity_for(name)
                scores.confusion[place] = [0] * len(images)
        unplaced = [own - sum(row) for own, row in zip(images, scores.confusion, strict=True)]
        return scores.model_copy(update={"unplaced": unplaced if any(unplaced) else []})
