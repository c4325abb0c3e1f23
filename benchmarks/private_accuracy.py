"""Accuracy against ε, for each method that takes one, on DINOv2-small with masked sums. It draws docs/privacy.png.

PACS is protected by image, and scored on its test split. The ultrasound set is protected by patient, and scored over
five folds. The other methods' figures stay as they are, and without arguments it only draws.
Usage: python benchmarks/private_accuracy.py --method METHOD [--draws N] PACS ULTRASOUND_MANIFEST
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedshift.common.config.request import Request
from fedshift.common.config.resolve import plan
from fedshift.launch.engines.inline import InlineGrid
from fedshift.report.figures import STYLE
from fedshift.server_app.reporting.observer import Silent
from fedshift.server_app.run import serve
from fedshift.strategies import find_method

ROOT = Path(__file__).resolve().parent.parent
RECORD, PICTURE = ROOT / "records/privacy.json", ROOT / "docs/privacy.png"
EPSILONS = (0.25, 0.5, 1, 2, 4, 8)
PLAIN = 1000  # The largest ε has next to no noise, and the same split by hash.
FIXED = {"scenario": "cross-silo", "backbone": "dinov2-small", "secure-aggregation": True}
FIXED |= {"fit": "stretch", "class-weight": "none", "site-heads": False}  # on both datasets alike
TITLES = {"pacs": "PACS, by image: accuracy (%)", "ultrasound": "Ultrasound, by patient: AUC over all sites"}

Figures = dict[str, dict[str, list[float]]]  # of one method: by dataset, then by ε


def overall(settings: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="fedshift-") as scratch:
        job = plan(Request([FIXED | settings], Path(scratch, "run")), find_method)
        return serve(InlineGrid(), job, Silent())["evaluation"]["overall"]


def measure(method: str, pacs: Path, ultrasound: Path, draws: int) -> Figures:
    """For each ε: PACS's accuracy in each draw of the noise, and the ultrasound set's AUC in each fold."""
    found: Figures = {"pacs": {}, "ultrasound": {}}
    for epsilon in (*EPSILONS, PLAIN):
        common = {"method": method, "epsilon": epsilon}
        settings = common | {"dataset": "pacs", "data": str(pacs.absolute()), "cache-precision": "bf16"}
        found["pacs"][str(epsilon)] = [overall(settings)["accuracy"] for _ in range(draws)]
        settings = common | {"data": str(ultrasound.absolute()), "folds": 5}
        found["ultrasound"][str(epsilon)] = [overall(settings | {"fold": fold})["auc"] for fold in range(1, 6)]
        print(epsilon, *(f"{name} {fmean(each[str(epsilon)]):.3f}" for name, each in found.items()), flush=True)
    return found


def plot(axes: Axes, values: dict[str, list[float]], method: str) -> None:
    """A line through the means, a dot for each run, and a dashed line for next to no noise."""
    (line,) = axes.plot(EPSILONS, [fmean(values[str(epsilon)]) for epsilon in EPSILONS], "o-", label=method)
    for epsilon in EPSILONS:
        runs = values[str(epsilon)]
        axes.plot([epsilon] * len(runs), runs, ".", color=line.get_color(), alpha=0.3)
    axes.axhline(fmean(values[str(PLAIN)]), color=line.get_color(), linestyle="--", linewidth=1)


def draw(record: dict[str, Figures]) -> Figure:
    figure = Figure((8, 3), layout="constrained")
    for axes, (dataset, title) in zip(figure.subplots(1, 2), TITLES.items(), strict=True):
        for method, figures in record.items():
            plot(axes, figures[dataset], method)
        axes.plot([], [], color="#444444", linestyle="--", linewidth=1, label=f"ε = {PLAIN}")
        axes.set(xscale="log", xlabel="ε, at δ = 0.00001", title=title)
        axes.set_xticks(EPSILONS, list(map(str, EPSILONS)))
        axes.minorticks_off()
        axes.legend(loc="lower right")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", type=Path, help="PACS, and the ultrasound set's manifest")
    parser.add_argument("--method", help="the one to measure")
    parser.add_argument("--draws", type=int, default=3, help="of the noise on PACS")
    given = parser.parse_args()
    if len(given.data) != (2 if given.method else 0):
        parser.error("To measure, give --method and both datasets.")
    if given.method:
        pacs, ultrasound = given.data
        found = measure(given.method, pacs, ultrasound, given.draws)
        RECORD.write_text(json.dumps(json.loads(RECORD.read_text()) | {given.method: found}, indent=1))
    with rc_context(STYLE):
        draw(json.loads(RECORD.read_text())).savefig(PICTURE, dpi=120, metadata={"Software": None})


if __name__ == "__main__":
    main()
