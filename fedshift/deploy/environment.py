"""The state folder and the environment variables of a server's or a site's processes."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fedshift.common.errors import UserError
from fedshift.common.machine import cores
from fedshift.common.storage.files import make_private
from fedshift.deploy.operator.bundles import BACKBONES
from fedshift.launch.environment import ALLOCATOR, PRIVACY_SWITCHES

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PULSE_FILE = "pulse"
_PULSE_LASTS = 45  # seconds


def keep_loopback_off_the_proxy() -> None:
    """A company's proxy cannot reach this machine's loopback, and HTTP clients make no exception for it."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if listed != "*":
        hosts = ",".join(dict.fromkeys([*filter(None, listed.split(",")), *_LOOPBACK]))
        os.environ.update(no_proxy=hosts, NO_PROXY=hosts)


@contextmanager
def service_state(bundle: Path, state: Path) -> Iterator[None]:
    """Create the state folder, keep other services out of it, and keep this one and its children inside it."""
    lock = FileLock(state / "server.lock")
    try:
        make_private(state)
        lock.acquire(timeout=3)
    except Timeout:
        raise UserError(f"Another server or site is using {state}.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {state}: {error.strerror}.") from error
    os.umask(0o077)
    for kept in state.iterdir():  # A container's volume may be open to all, and not ours to change.
        with suppress(OSError):
            kept.chmod(kept.stat().st_mode & 0o700)
    defaults = ALLOCATOR | {
        "FEDSHIFT_CACHE": str(state / "cache"),
        "FEDSHIFT_BACKBONES": str(bundle / BACKBONES),
        "TORCHINDUCTOR_CACHE_DIR": str(state / "compiled"),  # In a container, nothing in /tmp may be run.
        "OMP_NUM_THREADS": str(cores()),
        "OMP_WAIT_POLICY": "PASSIVE",  # Otherwise idle threads spin, and starve other sites on the same machine.
    }
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    os.environ.update(defaults | dict(os.environ) | PRIVACY_SWITCHES | {"FLWR_HOME": str(state / "flwr"), "PATH": path})
    (state / _PULSE_FILE).unlink(missing_ok=True)
    try:
        yield
    finally:
        (state / _PULSE_FILE).unlink(missing_ok=True)
        lock.release()


def note_health(state: Path) -> None:
    """A server calls this while sites can connect, and a site while the server answers it."""
    (state / _PULSE_FILE).touch()


def is_healthy(state: Path) -> bool:
    pulse = state / _PULSE_FILE
    return pulse.exists() and time.time() - pulse.stat().st_mtime < _PULSE_LASTS
