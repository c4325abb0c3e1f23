"""The optimiser that the settings describe, and what it keeps from one round to the next."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from fedshift.common.config.settings import Settings
from fedshift.common.models.trunk import Trunk
from fedshift.common.protocol.records import Tensors

# PyTorch's names for what lasts, and those of its records in a half's state.
LASTING = {"momentum_buffer": "momentum", "exp_avg": "adamw/mean", "exp_avg_sq": "adamw/square", "step": "adamw/step"}


def rate_factor(schedule: str, progress: float) -> float:
    """`progress` is the share of the task's rounds that came before this one."""
    if schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 0.1 ** ((progress >= 0.5) + (progress >= 0.75)) if schedule == "step" else 1.0


def build_optimizer(
    modules: Sequence[nn.Module], settings: Settings, round: int, backbone_lr_scale: float | None = None, **changes: Any
) -> Optimizer:
    """A fresh one, with the rate of that round. `changes` are SGD's arguments."""
    trained = nn.ModuleList(modules)
    arguments = settings.model_dump(include={"lr", "momentum", "weight_decay"}) | changes
    arguments["lr"] *= rate_factor(settings.lr_schedule, min((round - 1) / settings.rounds, 1))
    arguments["nesterov"] = bool(arguments.get("nesterov") and arguments["momentum"])
    scale = settings.backbone_lr_scale if backbone_lr_scale is None else backbone_lr_scale
    in_trunk = {p for module in trained.modules() if isinstance(module, Trunk) for p in module.parameters()}
    parameters = [p for p in trained.parameters() if p.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p not in in_trunk]},
        {"params": [p for p in parameters if p in in_trunk], "lr": arguments["lr"] * scale},
    ]
    if settings.optimizer == "adamw":
        betas = arguments["momentum"], 0.999
        return AdamW(groups, arguments["lr"], betas, weight_decay=arguments["weight_decay"])
    by_lists = {} if arguments.get("fused") else {"foreach": True}  # the same arithmetic, in far fewer calls
    return SGD(groups, **by_lists | arguments)


def restore_moments(optimizer: Optimizer, model: nn.Module, state: dict[str, Tensors]) -> None:
    parameters = dict(model.named_parameters())
    for key, record in LASTING.items():
        for name, kept in state.get(record, {}).items():
            restored = kept.to("cpu", copy=True) if key == "step" else torch.empty_like(parameters[name]).copy_(kept)
            optimizer.state[parameters[name]][key] = restored


def keep_moments(optimizer: Optimizer, model: nn.Module, state: dict[str, Tensors]) -> None:
    for key, record in LASTING.items():
        values = {name: optimizer.state[parameter].get(key) for name, parameter in model.named_parameters()}
        if lasting := {name: value for name, value in values.items() if value is not None}:
            state[record] = lasting
