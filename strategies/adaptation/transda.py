"""TransDA: SHOT with a moving-average teacher, whose centroids give soft labels as well as hard ones.

Yang et al., "Transformer-Based Source-Free Domain Adaptation", 2021.
"""

from collections.abc import Iterator

from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedshift.common.method import Batch, average, frozen_copy
from fedshift.strategies.adaptation import shot
from fedshift.strategies.adaptation.source_free import SourceFreeClient, SourceFreeMethod


class Options(shot.Options):
    teacher_lag: float = Field(0.001, ge=0, le=1)
    distil_weight: float = Field(1.0, ge=0)


def distillation_loss(logits: Tensor, similarity: Tensor) -> Tensor:
    """Cross-entropy against softmax(−cosine distance), which equals softmax(cosine), over the class count."""
    return F.cross_entropy(logits, similarity.softmax(1)) / logits.shape[1]


class TransDAClient(SourceFreeClient):
    options: Options

    def adapt_member(self) -> None:
        self.teacher = frozen_copy(self.member)
        self.self_train(self.member)

    def target_batches(self) -> Iterator[Batch]:
        lag = self.options.teacher_lag
        for batch in super().target_batches():
            yield batch
            self.teacher.load_state_dict(average([self.teacher.state_dict(), self.member.state_dict()], [lag, 1 - lag]))

    def relabel(self) -> None:
        self.similarity = self.clusters(self.teacher).similarity()

    def target_loss(self, batch: Batch) -> Tensor:
        logits = self.member(batch.x)
        similarity = self.rows_of(self.similarity, batch)
        loss = shot.shot_loss(logits, similarity.argmax(1), self.options.pseudo_weight)
        return loss + self.options.distil_weight * distillation_loss(logits, similarity)


class TransDA(SourceFreeMethod):
    """SHOT with a moving-average teacher and self-distillation."""

    name = "transda"
    options = Options
    client = TransDAClient
