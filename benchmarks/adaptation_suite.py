"""Does adapting do harm? Each method runs on each whole target. It writes records/adaptation-suite.json.

Usage: python benchmarks/adaptation_suite.py DATA [SET ...]      DATA holds the unpacked datasets.
"""

import sys
from itertools import product
from pathlib import Path

from adaptation_runs import SETS, adapted_alone, keep, outcome

METHODS = "source-only", "fdac", "kd3a", "shot", "fedridge-adapt"


def main(data: Path, names: list[str]) -> None:
    for name in names or SETS:
        path, targets = SETS[name]
        for target, method in product(targets, METHODS):
            found = outcome({"method": method, "data": str(data / path), "target": target})
            keep("adaptation-suite", f"{name}/{target}/{method}", found)
        for target in targets if name == "Ultrasound" else ():
            sources = [other for other in targets if other != target]
            keep("adaptation-suite", f"{name}/{target}/fedshift adapt", adapted_alone(data / path, target, sources))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
