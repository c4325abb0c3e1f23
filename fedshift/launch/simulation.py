"""The process that the supervisor starts: the server of one simulation after another."""

import json
import os
import sys
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from fedshift.common.config.request import Request
from fedshift.common.errors import RunError, UserError
from fedshift.launch.engines.forking import import_for_good, prepare_forks, write_output_to
from fedshift.launch.supervisor import OWNED_FILE

if TYPE_CHECKING:
    from fedshift.common.config.config import Config


def _make_run(request: Request, scratch: Path, log: Path | None) -> bool:
    """Return whether this process is fit for another run."""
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
    return not _leaves_traces(job.config)


def _leaves_traces(config: "Config") -> bool:
    """Ray stays as it was started, and the user's own code may have changed anything."""
    is_built_in = config.method.__module__.startswith("fedshift.") and ":" not in config.settings.backbone
    return config.settings.engine == "ray" or not is_built_in


def _outcome(request: Request, scratch: Path, log: Path | None) -> tuple[str, str]:
    """How the run has ended, and the reason if it has not completed. Only after "ready" does another follow."""
    try:
        return "ready" if _make_run(request, scratch, log) else "spent", ""
    except UserError as error:
        return "refused", str(error)
    except (RunError, OSError) as error:
        return "failed", str(error)
    except BaseException:
        return "failed", traceback.format_exc()


def main(scratch: Path, supervisor: Connection) -> None:
    os.set_inheritable(supervisor.fileno(), False)  # It must close when this process ends.
    with suppress(EOFError, ConnectionError):
        while True:
            request, log = json.loads(supervisor.recv_bytes())
            outcome = _outcome(Request.from_json(request), scratch, log and Path(log))
            sys.stdout.flush()
            supervisor.send_bytes(json.dumps(outcome).encode())
    os._exit(1)  # The supervisor has gone, and its watchdog ends the rest of the session.


if __name__ == "__main__":
    main(Path(sys.argv[1]), Connection(int(sys.argv[2])))
