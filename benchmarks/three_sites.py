"""Three methods on a server and three Office-Caltech10 sites, each in a network namespace of its own, over TLS.

Usage, as root: python benchmarks/three_sites.py office-caltech10.tar.gz
"""

import json
import sys
import tempfile
from pathlib import Path

from rig import Rig, copy_domains

from fedshift.datasets.archives import unpacked
from fedshift.datasets.folders import image_files, unwrap

SITES = {"north": ["amazon", "webcam"], "south": ["caltech"], "west": ["dslr"]}
RUNS = {
    "fedridge": [],
    "reffil": ["--set", "rounds=2"],
    "fdac": ["--set", "rounds=2", "--target", "west"],
}


def main(data: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="fedshift-") as scratch:
        folders = copy_domains(unwrap(data if data.is_dir() else unpacked(data)), Path(scratch, "data"), SITES)
        with Rig(Path(scratch), folders, namespaces=True) as rig:
            state = rig.server.mounts["/state"]
            for method, more in RUNS.items():
                run = rig.submit("--method", method, "--dataset", "office-caltech10", "--out", method, *more)
                printed = run.communicate()[0]
                if run.returncode:
                    sys.exit(printed)
                results = json.loads((state / method / "results.json").read_text())
                shown = ("status", "rounds", "last", "target_accuracy", "seconds", "dropped_replies")
                print(method, {key: results[key] for key in shown if key in results}, flush=True)
            print("Images on the server:", len(image_files(state)) + len(list(state.rglob("images.u8"))))
            (predictions,) = rig.sites["west"].mounts["/state"].glob("runs/fdac-*/predictions.csv")
            print("Predictions at the target:", len(predictions.read_text().splitlines()) - 1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
