"""Choosing the device that a site computes on."""

import torch

from fedshift.common.errors import UserError


def pick_device(wanted: str) -> torch.device:
    if wanted != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if wanted == "cuda":
        raise UserError("device=cuda, but PyTorch sees no CUDA device here. Use device=cpu or device=auto.")
    return torch.device("cpu")


def describe_device(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"
