"""The time for a sweep of eight demo runs, here and in an earlier release. The two sweeps take short turns.

Usage: python benchmarks/sweep_speed.py [--release 8364963] [--runs 8]
"""

import argparse
import os
import random
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from turns import Contender, time_a_round

ROOT = Path(__file__).resolve().parent.parent


def sweeper(checkout: Path, home: Path, runs: int) -> Contender:
    """Its first round is a short run that fills the cache, and its second is the sweep."""
    home.mkdir()
    (home / "sweep.toml").write_text(f"[grid]\nseed = {list(range(runs))}\n")
    fedshift = f"{shlex.quote(sys.executable)} -m fedshift"
    steps = f"{fedshift} run --engine inline --set rounds=1 --out warm", f"{fedshift} sweep sweep.toml --out runs"
    script = " && ".join(f'{step} && printf . > "$SPEED_MARKS"' for step in steps)
    environment = os.environ | {"PYTHONPATH": str(checkout), "FEDSHIFT_CACHE": str(home / "cache")}
    return Contender(["sh", "-c", script], environment, home)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", default="8364963")
    parser.add_argument("--runs", type=int, default=8)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sweeps-")))
        release = scratch / "checkout"
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, release], check=True)
        subprocess.run(["git", "-C", release, "checkout", "--quiet", arguments.release], check=True)
        sweeps = {}
        for name, checkout in {"now": ROOT, "release": release}.items():
            sweeps[name] = stack.enter_context(closing(sweeper(checkout, scratch / name, arguments.runs)))
            sweeps[name].start()
        now, then = time_a_round(sweeps, random.Random(0)).values()
    print(f"{now:.0f} s now, and {then:.0f} s in {arguments.release}: {now / then:.2f} of the time")


if __name__ == "__main__":
    main()
