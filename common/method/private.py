"""Gradient descent under differential privacy: a client's bounded sum, and the server's step on the noisy total.

The site adds the noise, outside the method. docs/guides/privacy.md derives the sensitivity.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedshift.common.method.context import Setup
from fedshift.common.method.optimizers import LASTING, build_optimizer, keep_moments, restore_moments
from fedshift.common.method.server import Server
from fedshift.common.method.traffic import Sent
from fedshift.common.method.weights import copy_of
from fedshift.common.protocol.records import Tensors
from fedshift.common.training.devices import to_device
from fedshift.common.training.images import Images
from fedshift.common.training.per_image import per_image_gradients, trained_parameters

COUNTS = "class counts"  # their name in the record, beside those of the parameters
CLASS_WEIGHTS = "class weights"  # the record that the server broadcasts

# An image adds at most a length of one to each part, so with these factors it adds one to the whole.
_FOR_GRADIENTS, _FOR_COUNTS = math.sqrt(0.95), math.sqrt(0.05)
_LEAST_NORM = 1e-30  # It keeps a gradient of zero at zero.
_CLEARLY = 3  # A count that is this many deviations of its noise above zero is of a class that is there.


def gradient_sum(network_of: Callable[..., nn.Module] = lambda model: model) -> Sent:
    """Declares the record of `clipped_gradients`. `network_of` gives the part of the method's model that it is for."""

    def shapes(server: Server, client: str) -> Tensors:
        return _empty_record(network_of(server.model), len(server.setup.classes))

    reveals = "the sum of its images' clipped gradients, and its class counts, both with noise"
    return Sent(reveals, reduce="sum", like=shapes, sensitivity=1.0)


def clipped_gradients(network: nn.Module, images: Images, setup: Setup, received: Mapping[str, Tensors]) -> Tensors:
    """The sum of the images' gradients of the cross-entropy, for the parameters that train, and the class counts.

    An image adds at most its share to the record's norm, whatever the weights are, and whatever was `received`.
    """
    assert images.shares is not None, "The run has no epsilon."
    classes = len(setup.classes)
    record = _empty_record(network, classes)
    class_weights = _class_weights(received, classes).to(record[COUNTS].device)
    for batch, gradients in per_image_gradients(network, images, classes):
        shares = to_device(images.shares[batch.index], batch.x.device)
        factors = _FOR_GRADIENTS * shares * class_weights[batch.y]
        summed = factors @ _clipped(gradients, setup.settings.clip_norm)
        sizes = [record[name].numel() for name in gradients]
        for name, part in zip(gradients, summed.split(sizes), strict=True):
            record[name] += part.view_as(record[name])
        record[COUNTS].index_add_(0, batch.y, _FOR_COUNTS * shares)
    return record


def _empty_record(network: nn.Module, classes: int) -> Tensors:
    parameters = trained_parameters(network)
    device = next(iter(parameters.values())).device
    shapes = {name: parameter.shape for name, parameter in parameters.items()} | {COUNTS: torch.Size([classes])}
    return {name: torch.zeros(shape, dtype=torch.float64, device=device) for name, shape in shapes.items()}


def _class_weights(received: Mapping[str, Tensors], classes: int) -> Tensor:
    """The server chooses them, so each is held between zero and one."""
    weights = received.get(CLASS_WEIGHTS, {}).get("values", torch.ones(classes))
    return weights.double().reshape(classes).nan_to_num(0).clamp(0, 1)


def _clipped(gradients: Tensors, clip_norm: float) -> Tensor:
    """A row for each image, clipped to `clip_norm` and divided by it. One that is not finite counts as zero."""
    rows = torch.cat([gradient.reshape(len(gradient), -1) for gradient in gradients.values()], dim=1).double()
    norms = rows.norm(dim=1, keepdim=True)
    rows /= norms.clamp(min=max(clip_norm, _LEAST_NORM))
    return rows.masked_fill_(~norms.isfinite(), 0)


@dataclass
class PrivateDescent:
    """The server's side. It uses only noisy totals, so it costs no privacy. All that it remembers is in `state`."""

    network: nn.Module  # for its names and shapes; it does not change
    setup: Setup
    state: dict[str, Tensors]

    def restart(self) -> None:
        """Forget the optimiser's moments and the class counts, as a new task must."""
        for record in (COUNTS, *LASTING.values()):
            self.state.pop(record, None)

    def broadcast(self) -> dict[str, Tensors]:
        """What `clipped_gradients` needs among the records that a client has received."""
        return {CLASS_WEIGHTS: {"values": self._class_weights()}}

    def step(self, weights: Tensors, total: Tensors, noise: float, round: int) -> Tensors:
        """The network's trained parameters after one step of the settings' optimiser from `weights`."""
        class_weights = self._class_weights()  # those that the clients have used
        self._add_counts(total[COUNTS] / _FOR_COUNTS, noise / _FOR_COUNTS)
        counts, deviation = self._mean_counts()
        units = max(float(class_weights @ counts), deviation)

        network = copy_of(self.network)
        parameters = trained_parameters(network)
        for name, parameter in parameters.items():
            parameter.detach().copy_(weights[name])
            parameter.grad = (total[name] / _FOR_GRADIENTS / units).to(parameter)
        optimizer = build_optimizer([network], self.setup.settings, round)
        restore_moments(optimizer, network, self.state)
        optimizer.step()
        keep_moments(optimizer, network, self.state)
        return {name: p.detach() for name, p in network.named_parameters(remove_duplicate=False) if p.requires_grad}

    def _add_counts(self, counts: Tensor, deviation: float) -> None:
        new = {"sum": counts, "variance": counts.new_tensor(deviation**2), "rounds": counts.new_tensor(1)}
        earlier = self.state.get(COUNTS, {})
        self.state[COUNTS] = {name: earlier.get(name, 0) + value for name, value in new.items()}

    def _mean_counts(self) -> tuple[Tensor, float]:
        """Over the rounds so far, with the standard deviation of their noise."""
        kept = self.state[COUNTS]
        return kept["sum"] / kept["rounds"], float(kept["variance"].sqrt() / kept["rounds"])

    def _class_weights(self) -> Tensor:
        """No image may count more than once, so to balance the classes, the common ones count less."""
        equal = torch.ones(len(self.setup.classes), dtype=torch.float64)
        if self.setup.settings.class_weight != "balanced" or COUNTS not in self.state:
            return equal
        counts, deviation = self._mean_counts()
        present = counts[counts > _CLEARLY * deviation]
        return present.min() / counts.clamp(min=present.min()) if len(present) else equal
