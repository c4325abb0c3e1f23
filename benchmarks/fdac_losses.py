"""Do FDAC's two losses help on medical images? It writes records/fdac-losses.json.

Usage: python benchmarks/fdac_losses.py DATA [SET ...]      DATA holds the unpacked datasets.
"""

import csv
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
from adaptation_runs import SETS, keep, outcome

VARIANTS = {
    "both": {},
    "no-augmentation": {"lambda1": 0},
    "no-matching": {"lambda2": 0},
    "neither": {"lambda1": 0, "lambda2": 0},
}
SEEDS = 0, 1, 2
MOST_IN_A_CLASS = {"Ultrasound": None, "HAM10000": 100}  # images at a site


def sample(manifest: Path, most: int | None, folder: Path) -> Path:
    with manifest.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    cells: dict[tuple[str, str], list[list[str]]] = {}
    for row in (rows[place] for place in np.random.default_rng(0).permutation(len(rows))):
        line = [str(manifest.parent / row["path"]), row["domain"], row["label"], row["group"]]
        cells.setdefault((row["domain"], row["label"]), []).append(line)
    with (sampled := folder / "sample.csv").open("w", newline="", encoding="utf-8") as file:
        kept = [line for cell in cells.values() for line in cell[:most]]
        csv.writer(file).writerows([["path", "domain", "label", "group"], *kept])
    return sampled


def main(data: Path, names: list[str]) -> None:
    for name in names or MOST_IN_A_CLASS:
        path, targets = SETS[name]
        with tempfile.TemporaryDirectory() as scratch:
            manifest = sample(data / path, MOST_IN_A_CLASS[name], Path(scratch))
            for target, variant in product(targets, VARIANTS):
                settings = {"method": "fdac", "data": str(manifest), "target": target, **VARIANTS[variant]}
                found = [outcome(settings | {"seed": seed})["adapted"]["balanced"] for seed in SEEDS]
                keep("fdac-losses", f"{name}/{target}/{variant}", found)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
