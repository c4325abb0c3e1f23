"""The axes of a network's weights that have an entry for each class or task.

A module declares them in the attributes `class_axes` and `task_axes`, which map a weight's name to its axis.
"""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from fedshift.common.errors import UserError
from fedshift.common.training.devices import to_device

_NEVER = -1e4  # a logit that gives a probability of zero, and no NaN in a loss


def declared_axes(model: nn.Module, kind: Literal["class_axes", "task_axes"]) -> dict[str, int]:
    axes = {
        f"{prefix}.{name}".removeprefix("."): axis
        for prefix, module in model.named_modules()
        for name, axis in getattr(module, kind, {}).items()
    }
    if unknown := axes.keys() - model.state_dict().keys():
        raise UserError(f"The network names '{min(unknown)}' in {kind}, but has no such weight.")
    return axes


def extended(old: Tensor, fresh: Tensor, axis: int) -> Tensor:
    """`old`, followed along the axis by the entries that only `fresh` has. If they differ otherwise, just `old`."""
    if fresh.ndim != old.ndim or fresh.shape[axis] < old.shape[axis]:
        return old
    kept, added = fresh.split([old.shape[axis], fresh.shape[axis] - old.shape[axis]], axis)
    return torch.cat([old, added], axis) if kept.shape == old.shape else old


def hide_classes(model: nn.Module, hidden: Sequence[bool]) -> None:
    """From now on the model gives these classes no probability. Losses call its classifiers too, so those do alike."""
    if not any(hidden):
        return
    owners = {name.rpartition(".")[0] for name, axis in declared_axes(model, "class_axes").items() if axis == 0}
    classifiers = [module for module in map(model.get_submodule, sorted(owners)) if isinstance(module, nn.Linear)]
    for module in (model, *classifiers):
        module.register_forward_hook(partial(_hide, list(hidden)))


def _hide(hidden: list[bool], module: nn.Module, inputs: object, output: object) -> object:
    """A method may also call its network for something else than logits."""
    if not (isinstance(output, Tensor) and output.shape[-1:] == (len(hidden),)):
        return output
    return output.masked_fill(to_device(torch.tensor(hidden), output.device), _NEVER)
