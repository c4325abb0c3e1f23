"""What masks add to a deployed round of ten sites that train nothing, with a 20 MB model. All share this machine.

Usage: python benchmarks/masked_round.py
"""

import tempfile
from pathlib import Path

from data_scale import write_images
from deployed_round import show, time_fedshift

from tests.support.rig import Rig

SITES, ROUNDS = [f"site-{number}" for number in range(10)], 5


def main(scratch: Path) -> None:
    write_images(scratch / "data", 1000, domains=1)
    with Rig(scratch, dict.fromkeys(SITES, scratch / "data")) as rig:
        plain, masked = (
            show(name, time_fedshift(rig, scratch / name, {"secure-aggregation": name == "masked"}, ROUNDS))
            for name in ("plain", "masked")
        )
    print(f"A masked round takes {masked / plain:.2f} times as long.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="fedshift-", ignore_cleanup_errors=True) as folder:
        main(Path(folder))
