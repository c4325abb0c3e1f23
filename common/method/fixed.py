"""The weights that take no gradient. Every side builds them alike, so they need not travel."""

import hashlib
from functools import cached_property
from itertools import compress

import torch
from torch import nn

from fedshift.common.protocol.records import Tensors

_LEFT_OUT = "fedshift/left out"


class FixedWeights:
    """One that a method changes by other means does travel."""

    def __init__(self, untrained: nn.Module) -> None:
        parameters = dict(untrained.named_parameters(remove_duplicate=False))
        trains_any = any(parameter.requires_grad for parameter in parameters.values())  # Otherwise they are solved.
        frozen = {name for name, parameter in parameters.items() if trains_any and not parameter.requires_grad}
        self.values = {name: tensor.clone() for name, tensor in untrained.state_dict().items() if name in frozen}

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.values.values():
            digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
        return digest.hexdigest()[:32] if self.values else ""

    def left_out_of(self, weights: Tensors) -> Tensors:
        return {name: t for name, t in weights.items() if not (name in self.values and t.equal(self.values[name]))}

    def shortened(self, record: Tensors) -> Tensors:
        """Any other record, such as a teacher's weights. It says which it lacks."""
        kept = self.left_out_of(record)
        is_left_out = [name in record and name not in kept for name in self.values]
        return kept | {_LEFT_OUT: torch.tensor(is_left_out)} if any(is_left_out) else record

    def restored(self, record: Tensors) -> Tensors:
        """The inverse of `shortened`."""
        if _LEFT_OUT not in record:
            return record
        left_out = {name: self.values[name].clone() for name in compress(self.values, record[_LEFT_OUT].tolist())}
        return {name: tensor for name, tensor in record.items() if name != _LEFT_OUT} | left_out

    def put_back(self, weights: Tensors, like: Tensors) -> Tensors:
        """In the order of `like`, and only those that it has."""
        missing = {name: self.values[name] for name in (self.values.keys() & like.keys()) - weights.keys()}
        if not missing:
            return weights
        whole = weights | missing
        return {name: whole[name] for name in like if name in whole} | whole
