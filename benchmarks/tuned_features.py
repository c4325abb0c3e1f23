"""What training gains over frozen features on medical images: `fedtune` beside `fedridge`, both with their defaults.

All sites train together. HAM10000 is scored on its default test split, which is by lesion. The ultrasound set is small,
so it is scored over five folds by patient. Usage: python benchmarks/tuned_features.py NAME MANIFEST OUT [WORKERS]
NAME is `ham10000` or `ultrasound`. Runs that OUT already holds are not repeated.
"""

import json
import sys
from pathlib import Path
from typing import Any

import fedshift

RECORD = Path(__file__).resolve().parent.parent / "records/tuned-features.json"
SPLITS: dict[str, list[dict[str, int]]] = {
    "ham10000": [{}],
    "ultrasound": [{"folds": 5, "fold": fold} for fold in range(1, 6)],
}
MODELS = {"shared": "shared_evaluation", "personal": "evaluation"}


def finished(method: str, settings: dict[str, Any], out: Path) -> fedshift.Run:
    if not out.exists():
        fedshift.run(method=method, scenario="cross-silo", out=out, **settings)
    return fedshift.load(out)


def figures(run: fedshift.Run) -> dict[str, Any]:
    """For the shared model and for the sites' own heads: over all test images, and at each site."""
    found: dict[str, Any] = {"minutes": run.results["seconds"] / 60}  # up to the end of the last round
    for model, key in MODELS.items():
        scores = {"overall": run.results[key]["overall"]} | run.results[key]["per_domain"]
        found[model] = {
            site: {name: each[name] for name in ("balanced_accuracy", "auc")} for site, each in scores.items()
        }
    last_round = json.loads((run.folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()[-1])
    return found | last_round.get("logged", {})


if __name__ == "__main__":
    name, manifest, out, *workers = sys.argv[1:]
    settings = {"data": manifest, "workers": int(workers[0]) if workers else "auto"}
    measured = {
        method: [
            figures(finished(method, settings | split, Path(out, f"{name}-{method}-{number}")))
            for number, split in enumerate(SPLITS[name], 1)
        ]
        for method in ("fedtune", "fedridge")
    }
    record = json.loads(RECORD.read_text(encoding="utf-8")) if RECORD.exists() else {}
    RECORD.write_text(json.dumps(record | {name: measured}, indent=1) + "\n", encoding="utf-8")
