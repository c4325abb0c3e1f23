"""SHOT: with its classifier frozen, a source model is made confident and diverse on the target.

Liang, Hu and Feng, "Do We Really Need to Access the Source Data? Source Hypothesis Transfer for Unsupervised
Domain Adaptation", ICML 2020.
"""

from functools import partial
from typing import Any

from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedshift.common.method import Batch, UserError
from fedshift.strategies.adaptation.bottleneck import BottleneckNet
from fedshift.strategies.adaptation.parts import entropy
from fedshift.strategies.adaptation.source_free import Ensemble, SourceFreeClient, SourceFreeMethod, SourceFreeOptions


class Options(SourceFreeOptions):
    pseudo_weight: float = Field(0.3, ge=0)


def shot_loss(logits: Tensor, labels: Tensor, pseudo_weight: float) -> Tensor:
    """The mean entropy, less the entropy of the mean prediction, plus cross-entropy on pseudo-labels."""
    diversity = entropy(logits.log_softmax(1).logsumexp(0))
    return entropy(logits).mean() - diversity + pseudo_weight * F.cross_entropy(logits, labels)


class SHOTClient(SourceFreeClient):
    def adapt_alone(self) -> None:
        """SHOT needs only features and logits, so it also adapts the one network of another method."""
        if isinstance(self.model, Ensemble):
            self.adapt()
            return
        if not self.model.eval()(next(self.data.in_order(2)).x).requires_grad:
            raise UserError(
                "shot trains the layers below the classifier, but in this model they are all frozen. "
                "With some labelled images, `fedshift adapt --labelled` fits a head for the new site."
            )
        self.member = self.model
        self.adapt_member()

    def file_index(self, network: Any) -> tuple[Tensor, Tensor]:
        if isinstance(network, BottleneckNet):
            return super().file_index(network)
        features = self.data.outputs(network, partial(SHOT().features_of, network))
        return features, self.data.outputs(network).softmax(1)

    def relabel(self) -> None:
        self.labels = self.clusters(self.member).similarity().argmax(1)

    def target_loss(self, batch: Batch) -> Tensor:
        return shot_loss(self.member(batch.x), self.rows_of(self.labels, batch), self.options.pseudo_weight)


class SHOT(SourceFreeMethod):
    """Information maximisation and centroid labels, for each source model."""

    name = "shot"
    options = Options
    client = SHOTClient
