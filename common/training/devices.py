"""The device that a site computes on: choosing it, moving tensors to it, and what it can do."""

import os
import re
import sys
import warnings
from functools import cache

import torch

from fedshift.common.errors import UserError

# We name an unusable driver ourselves, and once. PyTorch would do so in every worker.
warnings.filterwarnings("ignore", "CUDA initialization")


def pick_device(wanted: str) -> torch.device:
    """`auto` takes a GPU that works, and otherwise the CPU. `device_warning` says why it passed a GPU over."""
    if wanted not in ("auto", "cpu", "cuda"):
        raise UserError(f"The device must be auto, cpu or cuda, not '{wanted}'.")
    if wanted == "cpu":
        return torch.device("cpu")
    problem = gpu_problem()
    if problem is None:
        # cuDNN does not time its kernels, which it would do again for each client's last batch.
        torch.backends.cudnn.allow_tf32 = False  # Otherwise fp32 would cut a convolution's inputs to 10 bits.
        usable = usable_gpus()
        if torch.cuda.current_device() not in usable:
            torch.cuda.set_device(usable[0])
        return torch.device("cuda", torch.cuda.current_device())
    if wanted == "cuda":
        raise UserError(f"device=cuda, but {problem} To do without a GPU, use device=cpu or device=auto.")
    return torch.device("cpu")


def device_warning(wanted: str) -> str | None:
    """Why `auto` leaves this machine's GPU unused, if it does."""
    if wanted == "auto" and torch.cuda.device_count() and (problem := gpu_problem()):
        return f"The CPU is used, because {problem}"
    return None


def gpu_problem() -> str | None:
    """Why PyTorch cannot compute on a GPU here, and what to do about it. None if it can."""
    if not torch.cuda.is_available() and not torch.cuda.device_count():
        return "PyTorch sees no CUDA device here."
    try:
        torch.cuda.init()  # Counting GPUs needs no working driver; this does.
    except RuntimeError as error:
        cause = str(error).partition(". ")[0].strip()
        return (
            f"PyTorch, which is built for CUDA {torch.version.cuda}, cannot start it: {cause}. "
            "Update the NVIDIA driver, or install a PyTorch for the CUDA version that nvidia-smi shows."
        )
    if usable_gpus():
        return None
    major, minor = torch.cuda.get_device_capability(0)
    built = sorted({capability for _, capability in _kernels()})
    age, remedy = ("old", "an older") if 10 * major + minor < built[0] else ("new", "a newer")
    return (
        f"the {torch.cuda.get_device_name(0)} is too {age} for this PyTorch: its compute capability is "
        f"{major}.{minor}, and the kernels need {' or '.join(str(each / 10) for each in built)}. "
        f"Install a PyTorch for {remedy} CUDA."
    )


def usable_gpus() -> list[int]:
    """A binary kernel runs on later GPUs of its own generation, and a `compute` one is compiled for any later GPU."""

    def has_kernels(gpu: int) -> bool:
        major, minor = torch.cuda.get_device_capability(gpu)
        fitting = [(kind, built) for kind, built in _kernels() if built <= 10 * major + minor]
        return any(kind == "compute" or built // 10 == major for kind, built in fitting)

    return [gpu for gpu in range(torch.cuda.device_count()) if not _kernels() or has_kernels(gpu)]


def _kernels() -> list[tuple[str, int]]:
    """Each kind, with ten times the compute capability that it is built for."""
    found = (re.match(r"(sm|compute)_(\d+)", name) for name in torch.cuda.get_arch_list())
    return [(each[1], int(each[2])) for each in found if each]


def exit_if_the_gpu_is_lost() -> None:
    """After some errors, CUDA fails every later call of a process. A worker that has died is replaced."""
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(f"This worker ends, since its GPU has failed: {error}", file=sys.stderr, flush=True)
            os._exit(1)


def arithmetic(device: torch.device) -> str:
    """A name for how float32 is rounded on the device. A method's code may have switched TF32 on."""
    convolutions = "tf32" if device.type == "cuda" and torch.backends.cudnn.allow_tf32 else "fp32"
    return f"{device.type}-{convolutions}-{torch.get_float32_matmul_precision()}"


@cache
def can_compile(device: torch.device) -> bool:
    """Compiling needs a C++ compiler, and a folder from which its output may be run. The image has no compiler."""
    try:
        torch.compile(torch.neg)(torch.ones(2, device=device))
    except Exception as error:  # Each stage of the compiler has errors of its own.
        cause = str(error).strip().partition("\n")[0]
        print(f"Warning: going on without compile=true, which does not work here: {cause}", file=sys.stderr)
        return False
    return True


def describe_device(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from ordinary memory would make the host wait until the GPU has finished all its work."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Without instructions for it, bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported()


def uses_a_gpu(wanted: str) -> bool:
    """Whether `pick_device` would give a GPU. Unlike it, this refuses nothing."""
    return wanted != "cpu" and gpu_problem() is None


def fastest_precision(wanted_device: str) -> str:
    """What `precision=auto` becomes for a simulation on this machine."""
    device = torch.device("cuda" if uses_a_gpu(wanted_device) else "cpu")
    return "bf16" if has_fast_bfloat16(device) else "fp32"


def precision_warning(precision: str, wanted_device: str) -> str | None:
    if precision == "bf16" and fastest_precision(wanted_device) == "fp32":
        return (
            "This machine has no instructions for precision=bf16, so it is slow. fp32 is faster, and rounds otherwise."
        )
    return None


def mixed_precision(device: torch.device, precision: str) -> torch.autocast:
    """bfloat16 has float32's range, so gradients need no scaling. An unsettled `auto` uses it on GPUs only."""
    native = device.type == "cuda" and has_fast_bfloat16(device)
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16" or (precision == "auto" and native))
