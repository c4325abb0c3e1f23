"""Three sites in containers, with masks. One is killed at each step of a sum, and then the server is.

Usage: python benchmarks/container_masking.py
"""

import json
import shutil
import tempfile
from pathlib import Path

from fedshift.common.privacy.protocol import STEPS
from fedshift.datasets.catalogue.demo import demo_folder
from tests.support.containers import Federation, call, fedshift_in_image
from tests.support.rig import copy_domains, wait_for

SITES = {"north": ["plain"], "south": ["slanted"], "west": ["tinted"]}
METHOD = Path(__file__).with_name("overhead") / "dying.py"
# With a quorum of one, the run waits for the site to come back, so that it is there to be killed in the next round.
RUN = ["--dataset", "demo", "--domains", "plain,slanted,tinted", "--method", "/bundle/dying.py:Dying", "--out", "run"]
RUN += ["--set", "rounds=9", "--set", "quorum=1"]


def main(folder: Path) -> None:
    data = copy_domains(demo_folder(), folder / "data", SITES)
    fedshift_in_image(folder, "deploy", "init", "federation", "--host", "server", "--sites", ",".join(SITES))
    method = shutil.copy(METHOD, folder / "federation/server")
    for name in SITES:
        shutil.copy(method, folder / "federation/sites" / name)
        with (folder / "federation/sites" / name / "site.toml").open("a") as file:
            file.write("threads = 1\n")

    with Federation(folder / "federation", data) as federation:
        federation.up()
        for site in federation.sites.values():
            site.compose("exec", "site", "fedshift", "deploy", "approve", "/bundle", "/bundle/dying.py:Dying")
        running = federation.operate("run", *RUN)
        wait_for(lambda: federation.rounds("run") > len(STEPS) or running.poll() is not None, 900)
        call("docker", "kill", federation.server.container())
        print(running.communicate()[0], flush=True)
        call("docker", "start", federation.server.container())
        federation.await_online()
        print(federation.run("--resume", "--out", "run"))
        deaths = federation.sites["west"].compose("exec", "site", "ls", "/state/privacy").count("died-at-")
        results = json.loads((federation.fetch("run", folder / "run") / "results.json").read_text())
        print(f"The site died {deaths} times. The run is {results['status']}, after {results['rounds']} rounds.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="fedshift-") as scratch:
        main(Path(scratch))
