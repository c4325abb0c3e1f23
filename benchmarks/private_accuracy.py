"""Accuracy against ε, for the closed-form method on DINOv2-small with masked sums. It draws docs/privacy.png.

PACS is protected by image, and scored on its test split. The ultrasound set is protected by patient, and scored over
five folds. Usage: python benchmarks/private_accuracy.py PACS ULTRASOUND_MANIFEST
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib import rc_context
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
FIXED = {"method": "fedridge", "scenario": "cross-silo", "backbone": "dinov2-small", "secure-aggregation": True}
FIXED |= {"fit": "stretch", "class-weight": "none", "site-heads": False}  # on both datasets alike


def overall(settings: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="fedshift-") as scratch:
        job = plan(Request([FIXED | settings], Path(scratch, "run")), find_method)
        return serve(InlineGrid(), job, Silent())["evaluation"]["overall"]


def measure(pacs: str, ultrasound: str) -> dict[str, dict[str, list[float]]]:
    """For each ε: PACS's accuracy in three draws of the noise, and the ultrasound set's AUC in each fold."""
    found: dict[str, dict[str, list[float]]] = {"pacs": {}, "ultrasound": {}}
    for epsilon in (*EPSILONS, PLAIN):
        settings = {"dataset": "pacs", "data": pacs, "cache-precision": "bf16", "epsilon": epsilon}
        found["pacs"][str(epsilon)] = [overall(settings)["accuracy"] for _ in range(3)]
        settings = {"data": ultrasound, "folds": 5, "epsilon": epsilon}
        found["ultrasound"][str(epsilon)] = [overall(settings | {"fold": fold})["auc"] for fold in range(1, 6)]
        print(epsilon, *(f"{name} {fmean(each[str(epsilon)]):.3f}" for name, each in found.items()), flush=True)
    return found


def draw(found: dict[str, dict[str, list[float]]]) -> Figure:
    figure = Figure((8, 2.8), layout="constrained")
    titles = {"pacs": "PACS, by image: accuracy (%)", "ultrasound": "Ultrasound, by patient: AUC over all sites"}
    for axes, (name, values) in zip(figure.subplots(1, 2), found.items(), strict=True):
        for epsilon in EPSILONS:
            axes.plot([epsilon] * len(values[str(epsilon)]), values[str(epsilon)], ".", color="#bbbbbb")
        axes.plot(EPSILONS, [fmean(values[str(epsilon)]) for epsilon in EPSILONS], "o-", label="mean")
        axes.axhline(fmean(values[str(PLAIN)]), color="#444444", linestyle="--", label=f"ε = {PLAIN}")
        axes.set(xscale="log", xlabel="ε, at δ = 0.00001", title=titles[name])
        axes.set_xticks(EPSILONS, list(map(str, EPSILONS)))
        axes.minorticks_off()
        axes.legend(loc="lower right")
    return figure


if __name__ == "__main__":
    if sys.argv[1:]:
        RECORD.write_text(json.dumps(measure(*(str(Path(path).absolute()) for path in sys.argv[1:])), indent=1))
    with rc_context(STYLE):
        draw(json.loads(RECORD.read_text())).savefig(PICTURE, dpi=120, metadata={"Software": None})
