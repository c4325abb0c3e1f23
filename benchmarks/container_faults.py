"""A server and three Office-Caltech10 sites in containers: three methods, then kills, restarts and cut links.

With RELEASED_IMAGE, the bundles and the start of one run come from that image, and the rest from FEDSHIFT_IMAGE.
Usage: python benchmarks/container_faults.py office-caltech10.tar.gz [RELEASED_IMAGE]
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fedshift.datasets.reading.archives import unpacked
from tests.support.containers import IMAGE, Federation, Project, call, fedshift_in_image
from tests.support.rig import FEDSHIFT, copy_domains, wait_for

SITES = {"north": ["amazon", "webcam"], "south": ["caltech"], "west": ["dslr"]}
RUNS = {"fedridge": [], "reffil": ["--set", "rounds=2"], "fdac": ["--set", "rounds=2", "--target", "west"]}
# Every site is needed, and the target's momentum is at stake, so any lost work or state changes the model.
FRAGILE = ["--method", "fdac", "--target", "west", "--set", "backbone=resnet10", "--set", "quorum=1"]
FRAGILE += ["--set", "rounds=50", "--set", "round-timeout=600"]


class Trial:
    """One run, which is resumed whenever it has ended without completing."""

    def __init__(self, federation: Federation, name: str) -> None:
        self.federation, self.name, self.resumes = federation, name, 0
        self.process = federation.operate("run", "--out", name, *FRAGILE)

    def advance(self, beyond: float) -> None:
        def reached() -> bool:
            if self.process.poll():
                self.federation.await_online()
                self.resumes += 1
                self.process = self.federation.operate("run", "--out", self.name, "--resume")
            return self.process.poll() == 0 or self.federation.rounds(self.name) > beyond

        wait_for(reached, 600)

    def suffer(self, name: str, fault: Callable[[], object]) -> None:
        assert self.process.poll() is None, "the run ended before all its faults"
        since, resumes = time.monotonic(), self.resumes
        fault()
        self.advance(self.federation.rounds(self.name))
        outcome = "resumed" if self.resumes > resumes else "went on"
        print(f"{name}: {outcome}; the next round ended after {time.monotonic() - since:.0f} s", flush=True)

    def model(self, folder: Path) -> bytes:
        self.advance(float("inf"))
        return (self.federation.fetch(self.name, folder / self.name) / "model.safetensors").read_bytes()


def faults(federation: Federation) -> dict[str, Callable[[], object]]:
    def kill(project: Project) -> None:
        call("docker", "kill", project.container())
        call("docker", "start", project.container())

    def cut(project: Project, seconds: int) -> None:
        federation.disconnect(project)
        time.sleep(seconds)
        federation.reconnect(project)

    found: dict[str, Callable[[], object]] = {}
    for name, project in (("the target", federation.sites["west"]), ("the server", federation.server)):
        found[f"docker kill and start, {name}"] = partial(kill, project)
        found[f"docker compose restart, {name}"] = partial(project.compose, "restart")
        found |= {f"off the network for {seconds} s, {name}": partial(cut, project, seconds) for seconds in (10, 70)}
    return found | {"down and up, everything": partial(restart_all, federation, IMAGE)}


def restart_all(federation: Federation, image: str) -> None:
    for project in federation.projects:
        project.compose("down")
        project.env["FEDSHIFT_IMAGE"] = image
    federation.up()


def run_methods(federation: Federation, folder: Path) -> None:
    for method, more in RUNS.items():
        federation.run("--method", method, "--dataset", "office-caltech10", "--out", method, *more)
        results = json.loads((federation.fetch(method, folder / method) / "results.json").read_text())
        shown = ("status", "rounds", "last", "target_accuracy", "seconds", "dropped_replies")
        print(method, {key: results[key] for key in shown if key in results}, flush=True)
    predictions = federation.sites["west"].compose("exec", "site", "sh", "-c", "cat runs/fdac-*/predictions.csv")
    print("Predictions at the target:", len(predictions.splitlines()) - 1, flush=True)


def main(folder: Path, archive: Path, first_image: str = IMAGE) -> None:
    (amazon,) = unpacked(archive).glob("**/amazon")
    data = copy_domains(amazon.parent, folder / "data", SITES)
    words = ["deploy", "init", "federation", "--host", "server", "--sites", ",".join(SITES)]
    fedshift_in_image(folder, *words, image=first_image)
    subprocess.run([*FEDSHIFT, "deploy", "backbone", folder / "federation", "dinov2-small"], check=True)
    for file in folder.glob("federation/sites/*/site.toml"):
        file.write_text(file.read_text().replace("# threads = 4", "threads = 1"))

    with Federation(folder / "federation", data, first_image) as federation:
        federation.up()
        trial = Trial(federation, "broken")
        trial.advance(1)
        if first_image != IMAGE:
            trial.suffer(f"upgrade from {first_image}", partial(restart_all, federation, IMAGE))
        for name, fault in faults(federation).items():
            trial.suffer(name, fault)
        assert trial.model(folder) == Trial(federation, "unbroken").model(folder)
        print("The model equals that of an unbroken run, bit for bit.", flush=True)
        run_methods(federation, folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="fedshift-") as scratch:
        main(Path(scratch), Path(sys.argv[1]), *sys.argv[2:])
