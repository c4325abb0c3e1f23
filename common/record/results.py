"""results.json, and the figures in it. Nothing here imports torch."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from fedshift.common.errors import UserError
from fedshift.common.files import write_atomically
from fedshift.common.text import counted

RESULTS_FILE = "results.json"
FORMAT_VERSION = 1


def write_results(folder: Path, results: Mapping[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **results}, indent=2, allow_nan=False)
    write_atomically(folder / RESULTS_FILE, f"{text}\n".encode())


def read_results(folder: Path) -> dict[str, Any]:
    path = folder / RESULTS_FILE
    if not path.is_file():
        raise UserError(f"{folder} is not a run folder: it has no {RESULTS_FILE}.")
    try:
        results = json.loads(path.read_bytes())
        version = results["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged or not from fedshift: {error}") from error
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}; this fedshift reads {FORMAT_VERSION}. Upgrade it.")
    return results


def mark_ended(folder: Path, status: str, reason: str) -> None:
    """Record that a run which was under way has `failed` or was `stopped`."""
    if (folder / RESULTS_FILE).is_file() and (results := read_results(folder))["status"] == "running":
        write_results(folder, results | {"status": status, "reason": reason})


def flaws(results: Mapping[str, Any]) -> list[str]:
    """What nobody should read a run's figures without."""
    found = []
    if count := results.get("dropped_replies"):
        found.append(f"{counted(count, 'reply')} dropped")
    if count := results.get("withheld_images"):
        found.append(f"{counted(count, 'image')} withheld")
    if count := results.get("unused_images"):
        found.append(f"{counted(count, 'image file')} not used")
    return found


def incremental_figures(steps: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
    """Avg and Last of the pooled accuracies. Forgetting is the mean drop from its best of each earlier domain.

    A continued run may be unable to score earlier domains. If it can score none, its forgetting is unknown.
    """
    if not steps:
        return dict.fromkeys(("avg", "last", "forgetting"))
    final = steps[-1]["per_domain"]
    earlier = [step["domain"] for step in steps[:-1] if step["domain"] in final]
    drops = [max(step["per_domain"].get(name, 0) for step in steps) - final[name] for name in earlier]
    pooled = [step["pooled_accuracy"] for step in steps]
    forgetting = fmean(drops) if drops else 0.0 if len(steps) == 1 else None
    return {"avg": fmean(pooled), "last": pooled[-1], "forgetting": forgetting}
