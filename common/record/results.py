"""results.json, and the figures in it. Nothing here imports torch."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from fedshift.common.files import write_atomically

RESULTS_FILE = "results.json"
FORMAT_VERSION = 1


def write_results(folder: Path, results: Mapping[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **results}, indent=2, allow_nan=False)
    write_atomically(folder / RESULTS_FILE, f"{text}\n".encode())


def read_results(folder: Path) -> dict[str, Any]:
    return json.loads((folder / RESULTS_FILE).read_bytes())


def mark_ended(folder: Path, status: str, reason: str) -> None:
    """Record that a run which was under way has `failed` or was `stopped`."""
    if (folder / RESULTS_FILE).is_file() and (results := read_results(folder))["status"] == "running":
        write_results(folder, results | {"status": status, "reason": reason})


def incremental_figures(steps: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
    """Avg and Last of the pooled accuracies. Forgetting is the mean drop from its best of each earlier domain."""
    if not steps:
        return dict.fromkeys(("avg", "last", "forgetting"))
    drops = [
        max(later["per_domain"][step["domain"]] for later in steps[task:]) - steps[-1]["per_domain"][step["domain"]]
        for task, step in enumerate(steps[:-1])
    ]
    pooled = [step["pooled_accuracy"] for step in steps]
    return {"avg": fmean(pooled), "last": pooled[-1], "forgetting": fmean(drops) if drops else 0.0}
