"""Wall time and peak memory of one `fedshift run`, over all its processes. Linux only; use an idle machine.

python benchmarks/run_cost.py [arguments of fedshift run]
"""

import subprocess
import sys
import time
from contextlib import suppress

import psutil


def main() -> int:
    start, peak = time.monotonic(), 0
    run = psutil.Popen([sys.executable, "-m", "fedshift", "run", *sys.argv[1:]], stdin=subprocess.DEVNULL)
    while True:
        with suppress(psutil.Error):  # PSS counts a page that processes share only once.
            peak = max(peak, sum(process.memory_full_info().pss for process in [run, *run.children(recursive=True)]))
        with suppress(psutil.TimeoutExpired):
            status: int = run.wait(timeout=3)
            print(f"{time.monotonic() - start:.0f} s, peak memory {peak / 1e9:.2f} GB")
            return status


if __name__ == "__main__":
    sys.exit(main())
