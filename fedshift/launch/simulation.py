"""The process that the supervisor starts: the server of one simulation after another."""

import json
import os
import sys
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from fedshift.common.config.request import Request
from fedshift.launch.engines.forking import import_for_good, prepare_forks, write_output_to
from fedshift.launch.exits import exit_status
from fedshift.launch.supervisor import OWNED_FILE

if TYPE_CHECKING:
    from fedshift.common.config.config import Config


def _make_run(request: Request, scratch: Path, log: Path | None) -> None:
    """It returns only if this process is fit for another run."""
    write_output_to(log)
    if request.get("engine") in (None, "processes") and not request.get("ray-address"):
        prepare_forks(scratch)  # The workers' imports then run beside ours, and beside the reading of the data.
    import_for_good("fedshift.launch.engines.choice")
    from fedshift.launch.engines.choice import simulate
    from fedshift.launch.execute import execute

    job = execute(
        request,
        partial(simulate, scratch=scratch, log=log),
        on_start=lambda folder: (scratch / OWNED_FILE).write_bytes(bytes(folder)),
    )
    (scratch / OWNED_FILE).unlink()
    if _leaves_traces(job.config):
        _exit(0)


def _leaves_traces(config: "Config") -> bool:
    """Ray stays as it was started, and the user's own code may have changed anything."""
    is_built_in = config.method.__module__.startswith("fedshift.") and ":" not in config.settings.backbone
    return config.settings.engine == "ray" or not is_built_in


def _serve(scratch: Path, supervisor: Connection) -> None:
    """Make runs until one fails, or the supervisor has gone."""
    while True:
        request, log = json.loads(supervisor.recv_bytes())
        try:
            status = exit_status(partial(_make_run, Request.from_json(request), scratch, log and Path(log)))
        except BaseException:
            traceback.print_exc()
            status = 1
        if status:
            _exit(status)
        supervisor.send_bytes(b"completed")


def _exit(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # The supervisor ends the rest of the session.


def main(scratch: Path, supervisor: Connection) -> None:
    os.set_inheritable(supervisor.fileno(), False)  # It must close when this process ends.
    with suppress(EOFError, ConnectionError):
        _serve(scratch, supervisor)
    _exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Connection(int(sys.argv[2])))
