"""Kill a simulation's workers and its server at seeded moments, and check that the run still ends well.

Usage: python benchmarks/faults.py
"""

import json
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.storage.tensor_files import load_groups
from tests.support.rig import FEDSHIFT, wait_for

SEED = 0
HANG = 600  # Seconds without a finished round that count as a hang, and end this script.
Start = Callable[..., subprocess.Popen[str]]


class Trial:
    """One run that is resumed whenever it has ended without completing."""

    def __init__(self, start: Start, out: Path, arguments: list[str]) -> None:
        self.start, self.folder, self.resumes = start, RunFolder(out), 0
        self.process = start("--out", out, *arguments)

    def rounds(self) -> int:
        """The rounds in the checkpoint. It raises if the file is damaged."""
        return load_groups(self.folder.checkpoint)[1]["progress"]["rounds"] if self.folder.checkpoint.exists() else 0

    def advance(self, beyond: float) -> None:
        def reached() -> bool:
            if self.process.poll():
                self.resumes += 1
                time.sleep(2)
                self.process = self.start("--out", self.folder.path, "--resume")
            return self.process.poll() == 0 or self.rounds() > beyond

        wait_for(reached, HANG)

    def suffer(self, faults: list[tuple[str, Callable[[], object]]], longest_wait: float, rng: random.Random) -> None:
        self.advance(0)
        for name, fault in faults:
            time.sleep(rng.uniform(0, longest_wait))
            assert self.process.poll() is None, "the run ended before all its faults"
            before, since, resumes = self.rounds(), time.monotonic(), self.resumes
            fault()
            after = self.rounds()
            assert after >= before, "a finished round was lost"
            self.advance(after)
            how = "resumed" if self.resumes > resumes else "went on"
            print(f"  after round {before}: {name}; {how}, next round in {time.monotonic() - since:.0f} s", flush=True)
        while self.process.poll() != 0:
            self.advance(self.rounds())
        results = json.loads((self.folder.path / "results.json").read_text())
        assert results["status"] == "completed"
        print(f"  completed {results['rounds']} rounds; {results['dropped_replies']} replies dropped", flush=True)

    def compare(self, arguments: list[str]) -> None:
        twin = self.folder.path.with_name(f"{self.folder.path.name}-unbroken")
        subprocess.run(
            [*FEDSHIFT, "run", "--engine", "inline", "--out", twin, *arguments], check=True, capture_output=True
        )
        assert self.folder.model.read_bytes() == RunFolder(twin).model.read_bytes()
        print("  the model equals an unbroken simulation's, bit for bit", flush=True)


def simulation(scratch: Path, rng: random.Random) -> None:
    def start(*arguments: object) -> subprocess.Popen[str]:
        return subprocess.Popen([*FEDSHIFT, "run", *map(str, arguments)], stdout=subprocess.DEVNULL, text=True)

    def descendants(generation: int) -> list[psutil.Process]:
        """The command starts the server, that the fork server, and that the workers. The shell is a watchdog."""
        with suppress(psutil.Error):
            found = [psutil.Process(trial.process.pid)]
            for _ in range(generation):
                found = [child for parent in found for child in parent.children() if child.name() != "sh"]
            return found
        return []

    def kill_a_worker() -> None:
        rng.choice(wait_for(lambda: descendants(3))).kill()

    def kill_the_server() -> None:
        wait_for(lambda: descendants(1))[0].kill()
        trial.process.wait(HANG)

    print("Simulation: fdac on the demo")
    arguments = ["--method", "fdac", "--set", "rounds=60", "--set", "steps-per-epoch=3"]
    trial = Trial(start, scratch / "simulated", arguments)
    faults: list[tuple[str, Callable[[], object]]] = [
        ("killed a worker", kill_a_worker),
        ("killed the server", kill_the_server),
    ] * 6
    trial.suffer(rng.sample(faults, len(faults)), 1.0, rng)
    trial.compare(arguments)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="fedshift-", ignore_cleanup_errors=True) as folder:
        simulation(Path(folder), random.Random(SEED))
