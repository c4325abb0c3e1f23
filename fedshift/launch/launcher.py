"""The one way to start a simulation. The commands, sweeps, comparisons and Python callers all come here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self, TextIO

from fedshift.common.config.request import Request
from fedshift.launch.environment import PRIVACY_SWITCHES
from fedshift.launch.sessions import pausing_on_ctrl_z
from fedshift.launch.supervisor import Supervisor


class Launcher:
    """Runs that it launches one after another share their start-up. Leaving its `with` ends all their processes."""

    def __init__(self) -> None:
        self._supervisor = Supervisor()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._supervisor.close()

    def launch(self, request: Request, output: TextIO | None = None, apart: bool = False) -> None:
        """Return when the run has completed, or raise why it has not. It prints to `output`, or to the terminal.

        The inline engine runs in this process, unless it is to run `apart`. The others always have their own.
        """
        if request.get("engine") == "inline" and not apart:
            _run_here(request, output)
            return
        with pausing_on_ctrl_z():
            self._supervisor.run(request, output)


def _run_here(request: Request, output: TextIO | None) -> None:
    os.environ.update(PRIVACY_SWITCHES)  # Flower and the model hub read them as they are imported.
    from fedshift.launch.execute import execute, run_inline

    with keeping_the_threads():
        execute(request, run_inline, output)


@contextmanager
def keeping_the_threads() -> Iterator[None]:
    """A run sets the number of PyTorch's threads, which its caller did not ask for."""
    import torch

    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
