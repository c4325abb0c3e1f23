"""The peak memory of the server of a closed-form run, for few clients and for many. Each upload is 17 MB.

Usage: python benchmarks/server_memory.py [CLIENTS ...]
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from data_scale import write_images

from tests.support.rig import FEDSHIFT

SETTINGS = {"expansion": 2048, "backbone-width": 16, "image-size": 32, "min-shard": 0, "concentration": 1000}


def peak(data: Path, out: Path, clients: int) -> tuple[float, float]:
    """In MB: its private memory, and that with the shared pages which it has touched."""
    flags = [word for key, value in (SETTINGS | {"clients": clients}).items() for word in ("--set", f"{key}={value}")]
    command = [*FEDSHIFT, "run", "--method", "fedridge", "--data", str(data), "--out", str(out), *flags]
    private = resident = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as launcher:
        while launcher.poll() is None:
            with suppress(psutil.Error):
                for server in psutil.Process(launcher.pid).children():
                    memory = server.memory_info()
                    private, resident = max(private, memory.rss - memory.shared), max(resident, memory.rss)
            time.sleep(0.02)
    assert launcher.returncode == 0
    return private / 1e6, resident / 1e6


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="fedshift-") as scratch:
        write_images(Path(scratch, "data"), 5000, domains=1)
        for clients in map(int, sys.argv[1:] or ["20", "1000"]):
            private, resident = peak(Path(scratch, "data"), Path(scratch, str(clients)), clients)
            print(f"{clients:>5} clients: {private:.0f} MB private, {resident:.0f} MB resident", flush=True)
