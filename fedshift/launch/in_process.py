"""Work for Python callers that happens in their own process, and must leave it as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fedshift.common.config.request import Request
from fedshift.common.config.resolve import plan
from fedshift.common.errors import UserError
from fedshift.launch.execute import execute, run_inline
from fedshift.launch.quiet import Silent
from fedshift.strategies import find_method


@contextmanager
def keeping_the_threads() -> Iterator[None]:
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def run_here(request: Request, quiet: bool) -> None:
    """For a method that was given as a class, which another process might not find."""
    if request.get("engine") != "inline":
        raise UserError(
            "A class runs in this process, with engine='inline'. For another engine, give it as 'my_file.py:MyMethod'."
        )
    with keeping_the_threads():
        if quiet:
            run_inline(plan(request, find_method), Silent())
        else:
            execute(request, run_inline)
