"""Where workers come from: copies of one process that has imported what they need, and done nothing else.

So a worker is ready at once, and it inherits no thread, lock or CUDA state. Nothing here imports torch.
"""

import atexit
import gc
import importlib
import io
import multiprocessing
import os
import sys
import tempfile
from functools import cache
from multiprocessing import forkserver
from pathlib import Path

from fedshift.launch.environment import FOR_WORKERS

FORKS = multiprocessing.get_context("forkserver")


def prepare_forks(scratch: Path) -> None:
    """Start that process, unless it runs already. It does its imports while the caller goes on."""
    FORKS.set_forkserver_preload(["fedshift.launch.engines.preloaded"])
    os.environ.update(FOR_WORKERS)  # This process has read its own values when it started.
    usual = tempfile.tempdir
    tempfile.tempdir = str(scratch)  # for its socket
    try:
        forkserver.ensure_running()
    finally:
        tempfile.tempdir = usual


@cache
def import_for_good(*modules: str) -> None:
    """Keep the garbage collector away from them. It would slow their import, and later pause training to scan them."""
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # Triton would otherwise report leaks.


def write_output_to(log: Path | None) -> None:
    """From now on, append all that this process prints to the file. Lines go out at once, as it may be killed."""
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(line_buffering=True)
        if log:
            with log.open("a") as file:
                os.dup2(file.fileno(), stream.fileno())
