"""Running a simulation in a process session of its own, and ending all of that session afterwards.

The command itself stays small and never imports torch, so it is always able to answer Ctrl-C.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from fedshift.common.config.request import Request
from fedshift.common.errors import RunError
from fedshift.common.record.results import mark_ended

PRIVACY_SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Keeps Ray on loopback. Otherwise it finds its address through a socket towards a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# glibc otherwise hands every large tensor back to the kernel, and faults its pages in again on the next step.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
# The server's memory should follow what it holds instead, so it gives each reply back, and has Ray do so at once.
_FOR_THE_SERVER = {"MALLOC_MMAP_THRESHOLD_": str(2**22), "RAY_free_objects_batch_size": "1"}

REQUEST_FILE = "request.json"
OWNED_FILE = "owned-folder"  # The child names its run folder here, once the folder is its own.


def supervise(request: Request) -> int:
    """Run the request on Ray, and return the exit status."""
    # Ray puts sockets in here, and the path of a socket is limited to about 100 bytes.
    scratch = Path(tempfile.mkdtemp(prefix="fedshift-", dir=None if len(tempfile.gettempdir()) < 16 else "/tmp"))
    try:
        (scratch / REQUEST_FILE).write_text(request.to_json())
        return _run_child(scratch, str(request.get("ray-address") or ""))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _run_child(scratch: Path, ray_address: str) -> int:
    environment = _FOR_THE_SERVER | {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
    environment |= PRIVACY_SWITCHES | {"FLWR_HOME": str(scratch / "flwr")}
    if ray_address and not ray_address.startswith(("127.", "localhost")):
        del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # Other machines must reach this one.
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # The child and Ray's workers import what we would.
    command = [sys.executable, "-P", "-m", "fedshift.launch.simulation", str(scratch)]
    # The child ends its session when its standard input closes, which covers this process being killed.
    child = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True)
    try:
        status = child.wait()
    finally:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # A second Ctrl-C must not cut this short.
            signal.signal(number, signal.SIG_IGN)
        interrupted = child.returncode is None
        child.kill()  # The server goes first, so that it cannot save a round whose workers were cut off.
        _end_session(child.pid)
        child.communicate()
        if sys.stdout.isatty():
            print("\x1b[?25h", end="", flush=True)  # The progress bar hides the cursor.
        reason = "interrupted" if interrupted else f"The simulation died with status {child.returncode}."
        if (scratch / OWNED_FILE).exists():
            folder = Path(os.fsdecode((scratch / OWNED_FILE).read_bytes()))
            mark_ended(folder, "stopped" if interrupted else "failed", reason)
    if status not in (0, 1, 2):
        raise RunError(f"{reason} If memory ran out, lower workers or batch-size, and use --resume.")
    return status


def _end_session(session: int) -> None:
    """Kill every other process of a session that we started. Checkpoints are atomic, so none needs notice."""
    deadline = time.monotonic() + 10
    while (members := _members(session)) and time.monotonic() < deadline:
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


def _members(session: int) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                members += [process, *process.children(recursive=True)]
    return [process for process in members if process.pid != os.getpid()]


if __name__ == "__main__":  # A child whose supervisor has died turns into this, and clears up in its place.
    _end_session(os.getpid())
    shutil.rmtree(sys.argv[1], ignore_errors=True)
