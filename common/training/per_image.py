"""Each image's own gradient, by Opacus."""

import logging
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedshift.common.protocol.records import Tensors
from fedshift.common.training.images import Batch, Images

_LARGEST_BATCH = 64
_MOST_VALUES = 2**24  # in the gradients of one batch


def trained_parameters(network: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}


class _Losses(nn.Module):
    """The cross-entropy for each class, as one layer that has only the network's trained parameters.

    Opacus runs such a layer on each image alone, so nothing in the network can mix two images.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        trained = trained_parameters(network)
        self.names = list(trained)
        self.trained = nn.ParameterList(trained.values())
        # As a submodule it would bring its frozen weights and its buffers along.
        self.logits = lambda weights, x: functional_call(network, weights, x)

    def forward(self, x: Tensor) -> Tensor:
        weights = dict(zip(self.names, self.trained, strict=True))
        return -self.logits(weights, x).log_softmax(1)


def per_image_gradients(network: nn.Module, images: Images, classes: int) -> Iterator[tuple[Batch, Tensors]]:
    """Batch by batch, the gradients of the cross-entropy, with the images along the first axis.

    It puts the network in evaluation mode: there is no dropout, and BatchNorm keeps to its stored statistics.
    """
    losses = _Losses(network.eval())
    size = _batch_size(sum(parameter.numel() for parameter in losses.trained))
    for batch in images.in_order(size):
        x = _filled(batch.x, size)
        chosen = F.one_hot(_filled(batch.y, size), classes).to(x.dtype)
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):  # The fused kernels cannot be mapped over images.
            gradients = _opacus()(losses, [x], chosen)
        yield batch, {name: gradients[p][: len(batch.x)] for name, p in zip(losses.names, losses.trained, strict=True)}


def _filled(rows: Tensor, size: int) -> Tensor:
    """A shorter batch is rounded differently, and some weights would make much of that. So the last is filled up."""
    return rows if len(rows) == size else rows[torch.arange(size, device=rows.device) % len(rows)]


def _batch_size(values: int) -> int:
    size = _LARGEST_BATCH
    while size > 1 and size * values > _MOST_VALUES:
        size //= 2
    return size


@cache
def _opacus() -> Callable[[nn.Module, list[Tensor], Tensor], dict[Tensor, Tensor]]:
    """It is slow to import. It would also set up the root logger, unless that has a handler."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        from opacus.grad_sample.functorch import ft_compute_per_sample_gradient
    finally:
        logging.root.removeHandler(handler)
    return ft_compute_per_sample_gradient
