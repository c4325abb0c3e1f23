"""FDAC's contrastive losses, and the two that the paper tries in place of domain augmentation."""

import torch
from torch import Tensor
from torch.nn import functional as F


def _contrast(similarity: Tensor, positive: Tensor, excluded: Tensor | None = None) -> Tensor:
    """The mean over anchors (rows) of the mean −log softmax at their positives. Rows without one are left out."""
    if excluded is not None:
        similarity = similarity.masked_fill(excluded, -torch.inf)
        positive = positive & ~excluded
    counts = positive.sum(1)
    per_anchor = -similarity.log_softmax(1).masked_fill(~positive, 0).sum(1) / counts.clamp(min=1)
    return per_anchor.sum() / (counts > 0).sum().clamp(min=1)


def supervised_contrast(z: Tensor, labels: Tensor, tau: float, anchors: int | None = None) -> Tensor:
    """Among unit vectors `z`, contrast each with the others of its label. Only the first `anchors` are anchors."""
    itself = torch.eye(len(z), dtype=torch.bool, device=z.device)[:anchors]
    return _contrast(z[:anchors] @ z.T / tau, labels[:anchors, None] == labels, itself)


def domain_augmentation_loss(views: Tensor, tau: float, all_anchors: bool = False) -> Tensor:
    """Eq. 3 for (models, batch, width) unit vectors, the target's first. An image's other views are its positives."""
    models, batch = views.shape[:2]
    images = torch.arange(batch, device=views.device).repeat(models)
    return supervised_contrast(views.flatten(0, 1), images, tau, None if all_anchors else batch)


def semantic_matching_loss(z: Tensor, labels: Tensor, prototypes: Tensor, classes: Tensor, tau: float) -> Tensor:
    """Eq. 6: contrast each image with the source prototypes, of which those of its pseudo-label are positive."""
    return _contrast(z @ prototypes.T / tau, labels[:, None] == classes)


def mixup_loss(mixed_logits: Tensor, mixed_predictions: Tensor) -> Tensor:
    """Eq. 11."""
    return F.cross_entropy(mixed_logits, mixed_predictions.detach())


def offset_tokens(state: Tensor, partner: Tensor, alpha: float) -> Tensor:
    """Eq. 12, which moves away from the partner image. A negative `alpha` moves towards it, as SSRT does."""
    return state + alpha * (state - state[partner]).detach()


def divergence_loss(reference: Tensor, other: Tensor, threshold: float = 0.0) -> Tensor:
    """Eq. 13: KL(reference ‖ other) from logits, over the images whose reference is surer than `threshold`."""
    log_p = reference.log_softmax(1)
    sure = log_p.amax(1).exp() > threshold
    return ((log_p.exp() * (log_p - other.log_softmax(1))).sum(1) * sure).sum() / sure.sum().clamp(min=1)
