"""Kill sites, workers and the server, and cut links, at seeded moments; check that every run still ends well.

Usage, as root: python benchmarks/faults.py [simulation] [deployment]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from rig import FEDSHIFT, Rig, copy_domains, wait_for

from fedshift.common.record.folder import RunFolder
from fedshift.common.record.tensor_files import load_groups
from fedshift.datasets.demo import demo_folder

SEED = 0
HANG = 600  # Seconds without a finished round that count as a hang, and end this script.
DOMAINS = ("plain", "slanted", "tinted")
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

    def kill(word: str) -> None:
        def found() -> list[psutil.Process]:
            with suppress(psutil.Error):
                family = psutil.Process(trial.process.pid).children(recursive=True)
                return [process for process in family if word in " ".join(process.cmdline())]
            return []

        rng.choice(wait_for(found)).kill()
        if word == "launch.simulation":
            trial.process.wait(HANG)

    print("Simulation: fdac on the demo")
    arguments = ["--method", "fdac", "--set", "rounds=60", "--set", "steps-per-epoch=3"]
    trial = Trial(start, scratch / "simulated", arguments)
    faults = [
        ("killed a worker", lambda: kill("ray::Client")),
        ("killed the server", lambda: kill("launch.simulation")),
    ] * 6
    trial.suffer(rng.sample(faults, len(faults)), 1.0, rng)
    trial.compare(arguments)


def deployment(scratch: Path, rng: random.Random) -> None:
    with Rig(scratch, copy_domains(demo_folder(), scratch / "data", {n: [n] for n in DOMAINS}), namespaces=True) as rig:

        def start(*arguments: object) -> subprocess.Popen[str]:
            return rig.server.exec("fedshift", "deploy", "run", *arguments, stdout=subprocess.DEVNULL)

        def cut(name: str, seconds: float) -> None:
            rig.link(name, up=False)
            time.sleep(seconds)
            rig.link(name, up=True)

        def crash() -> None:
            rig.server.kill()
            trial.process.kill()  # The operator's command ran in the same container.
            trial.process.wait()

        def faults(site: str, seconds: int) -> list[tuple[str, Callable[[], object]]]:
            kinds = [
                (f"killed {site}", rig.sites[site].kill),
                (f"cut {site} off for {seconds} s", lambda: cut(site, seconds)),
            ]
            return rng.sample([*kinds, ("killed the server", crash), ("killed the server", crash)], 4)

        state, common = rig.server.mounts["/state"], ["--dataset", "demo", "--set", "round-timeout=150"]
        print("Deployment: fdac, with every site needed and the target's optimiser state at stake")
        arguments = [*common, "--method", "fdac", "--target", "tinted", "--set", "rounds=12", "--set", "quorum=1"]
        trial = Trial(start, state / "adapting", arguments)
        trial.suffer(faults("tinted", 20), 6, rng)
        trial.compare([*arguments, "--domains", ",".join(DOMAINS)])

        print("Deployment: reffil, with a quorum of a half")
        trial = Trial(start, state / "growing", [*common, "--domains", ",".join(DOMAINS), "--set", "rounds=6"])
        trial.advance(5)  # Until then only one site has joined.
        trial.suffer(faults("plain", 80), 4, rng)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["simulation", "deployment"]:
        with tempfile.TemporaryDirectory(prefix="fedshift-", ignore_cleanup_errors=True) as folder:
            {"simulation": simulation, "deployment": deployment}[part](Path(folder), random.Random(SEED))
