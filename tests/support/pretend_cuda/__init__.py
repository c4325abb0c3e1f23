"""A pretend CUDA GPU, on which the CUDA branches of the code run without one.

Its tensors say `cuda:0`, also to PyTorch's own C++, and compute on the CPU. It raises where a GPU would, and counts
in `waits` each place where the host would wait for the GPU. It knows nothing of real kernels, memory or speed.

`install` cannot be undone and uses PyTorch's private interfaces, so it needs a process of its own.
"""

from types import SimpleNamespace

import torch

from tests.support.pretend_cuda.backward import run_backward
from tests.support.pretend_cuda.tensors import Factories, Shortcuts, waits

__all__ = ["install", "waits"]


def install():
    torch._C._ensureCUDADeviceGuardSet()
    torch.autograd._engine_run_backward = run_backward
    torch.backends.cudnn.enabled = False
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    answers = {
        "_lazy_init": None,
        "is_available": True,
        "current_device": 0,
        "device_count": 1,
        "is_bf16_supported": True,
        "get_device_properties": SimpleNamespace(total_memory=24 * 2**30, name="pretend", major=8, minor=0),
        "get_device_name": "pretend",
        "get_device_capability": (8, 0),
        "is_current_stream_capturing": False,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    Factories().__enter__()
    Shortcuts().__enter__()
