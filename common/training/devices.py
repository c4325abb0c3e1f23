"""The device that a site computes on: choosing it, moving tensors to it, and its precision."""

import torch

from fedshift.common.errors import UserError


def pick_device(wanted: str) -> torch.device:
    if wanted != "cpu" and torch.cuda.is_available():
        torch.backends.cudnn.benchmark = True  # A run has few distinct shapes.
        return torch.device("cuda", torch.cuda.current_device())
    if wanted == "cuda":
        raise UserError("device=cuda, but PyTorch sees no CUDA device here. Use device=cpu or device=auto.")
    return torch.device("cpu")


def describe_device(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from ordinary memory would make the host wait until the card has finished all its work."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def mixed_precision(device: torch.device, precision: str) -> torch.autocast:
    """bfloat16 has float32's range, so gradients need no scaling. `auto` uses it on cards that have it natively."""
    native = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16" or (precision == "auto" and native))
