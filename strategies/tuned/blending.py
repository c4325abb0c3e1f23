"""Joining an expert's logits to the frozen head's, with the weights that held-out images support."""

import torch
from torch import Tensor

from fedshift.common.method import ABSENT, to_device

# A blend is a pair of weights: one for the frozen head's logits, and one for the expert's.
FROZEN_ONLY = torch.tensor([1.0, 0.0])
_FOR_THE_FROZEN = 2 ** (torch.arange(-4, 3) / 2)
_FOR_THE_EXPERT = torch.cat([torch.zeros(1), 2 ** (torch.arange(-10, 3) / 2)])
CANDIDATES = torch.cartesian_prod(_FOR_THE_FROZEN, _FOR_THE_EXPERT)
LOSSES_SHAPE = 2, len(CANDIDATES)
_USES_THE_EXPERT = CANDIDATES[:, 1] > 0
_CLEARLY = 3  # standard deviations of the noise in a difference


def blended(frozen: Tensor, expert: Tensor, blend: Tensor, is_known: Tensor) -> Tensor:
    """Logits in which only the classes that the expert knows trade probability. The others keep the frozen head's."""
    among_known = _among_known(frozen, expert, blend, is_known)
    of_all_known = frozen.masked_fill(~is_known, ABSENT).logsumexp(-1, keepdim=True)
    return torch.where(is_known, among_known + of_all_known, frozen)


def candidate_losses(frozen: Tensor, expert: Tensor, labels: Tensor, is_known: Tensor) -> Tensor:
    """For each image and candidate: the cross-entropy, less its mean over the candidates.

    No blend changes the probability of a class that the expert does not know, so such an image's row is zero.
    """
    candidates = to_device(CANDIDATES, frozen.device)[:, None]
    log_probabilities = _among_known(frozen, expert, candidates, is_known)
    losses = -log_probabilities[:, torch.arange(len(labels), device=labels.device), labels].T
    return (losses - losses.mean(1, keepdim=True)) * is_known[labels, None]


def _among_known(frozen: Tensor, expert: Tensor, blend: Tensor, is_known: Tensor) -> Tensor:
    logits = blend[..., :1] * frozen + blend[..., 1:] * expert
    return logits.masked_fill(~is_known, ABSENT).log_softmax(-1)


def image_weights(counts: Tensor, balanced: bool) -> Tensor:
    """Of an image of each class, in the two rows of losses: as the run weighs the classes, and as they occur.

    Uneven weights add up to fewer images, since they carry less evidence.
    """
    equal = torch.ones_like(counts)
    weights = torch.where(counts > 0, 1 / counts, 0) if balanced else equal
    return torch.stack([weights * (counts @ weights) / (counts @ weights.square()), equal])


def likeliest(losses: Tensor) -> Tensor:
    """The blend for the two rows of summed losses. Their exponentials are the candidates' likelihoods.

    The expert is used only if the images are likelier with it than without, on average over the candidates. The blend
    is then their posterior mean, which a handful of images cannot drive to an extreme. The ratio of its weights decides
    the predictions, and follows the first row. Their size calibrates the probabilities, and follows the second.
    """
    weighted, plain = -losses
    likelihoods = (weighted - weighted.max()).exp()
    if likelihoods[_USES_THE_EXPERT].mean() <= likelihoods[~_USES_THE_EXPERT].mean():
        return FROZEN_ONLY
    candidates = CANDIDATES[_USES_THE_EXPERT]
    ratios = (2 * (candidates[:, 1] / candidates[:, 0]).log2()).round()
    posterior = weighted[_USES_THE_EXPERT].softmax(0)
    for members in ratios == ratios.unique()[:, None]:
        posterior[members] = posterior[members].sum() * plain[_USES_THE_EXPERT][members].softmax(0)
    return (posterior.float() @ candidates.log()).exp()


def clearly_best(losses: Tensor, noise: float) -> Tensor:
    """The blend for noisy rows of losses: the best with the expert, if noise does not explain its lead."""
    mean = losses.mean(0)  # The difference of two such means has the noise of one value.
    lead = mean[~_USES_THE_EXPERT].min() - mean[_USES_THE_EXPERT].min()
    if lead <= _CLEARLY * noise:
        return FROZEN_ONLY
    return CANDIDATES[_USES_THE_EXPERT][mean[_USES_THE_EXPERT].argmin()]
