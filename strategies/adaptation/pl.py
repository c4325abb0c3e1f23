"""Pseudo-labelling, the simplest adapting baseline of the FDAC paper."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fedshift.common.method import AdaptationClient, AdaptationMethod, Batch


class PseudoLabelClient(AdaptationClient):
    def target_loss(self, batch: Batch) -> Tensor:
        logits = self.debiased(torch.stack([teacher(batch.x) for teacher in self.teachers.values()]))
        labels = logits.mean(0).argmax(1)
        return F.cross_entropy(self.model(batch.x), labels)


class PseudoLabel(AdaptationMethod):
    """The target trains on the class with the highest mean source logit."""

    name = "pl"
    mixed_precision = True
    client = PseudoLabelClient
