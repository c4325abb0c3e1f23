"""What a deployed round costs when nothing is trained: fedshift beside stock Flower's FedAvg, with a 20 MB model.

Both use the same SuperLink, gateway and two SuperNodes, over TLS on loopback. The first round of each is not counted.
Usage: python benchmarks/deployed_round.py
"""

import contextlib
import io
import json
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

from rig import Rig, copy_domains, wait_for

from fedshift.datasets.demo import demo_folder
from fedshift.deploy.control import control
from fedshift.deploy.submit import follow, start

APPS = Path(__file__).with_name("overhead")
ROUNDS = 4


def main(scratch: Path) -> None:
    with Rig(scratch, copy_domains(demo_folder(), scratch / "data", {"a": ["plain"], "b": ["plain"]})) as rig:
        wait_for(lambda: set(rig.status().values()) == {"online"})
        # One more round, since the last also scores.
        settings = ["--set", f"rounds={ROUNDS + 1}", "--set", "backbone-width=64", "--out", scratch / "ours"]
        run = rig.submit("--method", f"{APPS / 'idle.py'}:Idle", *settings)
        printed = run.communicate()[0]
        assert run.returncode == 0, printed
        rows = [json.loads(line) for line in (scratch / "ours/metrics.jsonl").read_text().splitlines()]
        ends = {"fedshift": [row["seconds"] for row in rows[:-1]]}
        print(f"fedshift's model: {rows[0]['bytes_down'] / 2e6:.1f} MB")

        with control(rig.deployment / "server") as client, contextlib.redirect_stdout(io.StringIO()) as log:
            files = {path.name: path.read_bytes() for path in APPS.glob("job_*.py")}
            follow(client, start(client, files, {"rounds": str(ROUNDS), "times": str(scratch / "times")}))
        assert log.getvalue().count("2 results and 0 failures") == ROUNDS, log.getvalue()
        ends["flower"] = json.loads((scratch / "times").read_text())

    seconds = {name: [later - earlier for earlier, later in pairwise(times)] for name, times in ends.items()}
    for name, rounds in seconds.items():
        print(f"{name:<9} median {median(rounds):.1f} s a round   ({', '.join(f'{each:.1f}' for each in rounds)})")
    print(f"ratio {median(seconds['fedshift']) / median(seconds['flower']):.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="fedshift-") as folder:
        main(Path(folder))
