"""The steps from each version of a stored format to the next. No other module knows of earlier releases.

A step is named after the version that it leads to. It gets a file's values and its path, and returns new values.
It may read the files beside that path, and writes nothing. Its constants say what a release did, so they never
follow today's defaults.

Releases 0.1 and 0.2 both wrote version 1. Nothing here imports torch.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

Values = dict[str, Any]

_UNSTATED_WRITER = "0.2.0 or earlier"

# Every run's config has had these keys, and those of 0.1 have none of the others.
_KEYS_OF_EVERY_RUN = {
    *("method", "dataset", "preset", "engine", "workers", "threads", "round-timeout", "eval-every", "allow-per-image"),
    *("backbone", "cache-frozen", "image-size", "momentum", "weight-decay", "clip-norm", "options"),
}
_KEYS_SINCE_0_2 = {"scenario", "reading", "pixel-rule", "fit", "optimizer", "cache-precision"}

# How a run behaved before each of these settings existed.
_SETTINGS_BEFORE_0_2: Values = {
    "reading": 1,
    "pixel-rule": 1,
    "group-by": "none",
    "skip-unreadable": False,
    "split-lists": False,
    "fit": "stretch",
    "mirror": True,
    "cache-precision": "plain",
    "optimizer": "sgd",
    "class-weight": "none",
    "calibration": 0.0,
    "evidence": False,
    "secure-aggregation": False,
    "min-group": 2,
    "delta": 1e-5,
    "precision": "fp32",
    "compile": False,
    "quorum": 0.0,
    "tensorboard": False,
    "keep-contributions": True,
    "min-shard": 0,
}
_SCENARIO_SETTINGS_BEFORE_0_2: dict[str, Values] = {
    "incremental": {"fold": 1, "order": 1, "growing-classes": False, "deal-classes": False},
    "cross-silo": {"fold": 1, "remeasure": False, "pooled": False},
}
_OPTIONS_BEFORE_0_2: dict[str, Values] = {
    "kd3a": {"exact-sources": 1000},
    "fedridge": {"patches": False},
    "fedridge-adapt": {"patches": False},
}

# 0.1 passed over images with these endings, and over published validation splits. It took all that a manifest listed.
_ENDINGS_SINCE_0_2 = ("jfif", "jpe", "jif", "pjpeg", "pjp", "pbm", "pnm", "dcm", "dicom")
_FILES_UNREAD_BY_0_1 = [
    *(f"*.{spelling}" for ending in _ENDINGS_SINCE_0_2 for spelling in (ending, ending.upper())),
    *("*_val.txt", "*_val_labels.txt", "val*.parquet", "dev*.parquet"),
]
_MANIFEST_ENDINGS_OF_0_1 = (".csv", ".tsv", ".txt")
_MANIFEST_ENDINGS_OF_0_2 = (*_MANIFEST_ENDINGS_OF_0_1, ".xlsx", ".xlsm")

# Both parted copies, refused files of several frames, and only warned of what `allow` names.
_READING_BEFORE_0_3: Values = {
    "join-copies": False,
    "frames": 0,
    "client-column": "none",
    "allow": ["masks", "odd-labels", "parted-groups", "missing-groups", "missing-splits"],
}
_SETTINGS_BEFORE_0_3: Values = _READING_BEFORE_0_3 | {
    "readout": "last",
    "added-blocks": 0,
    "lora-rank": 0,
    "copy-size": 0,
    "lr-schedule": "constant",
}
_SCENARIO_SETTINGS_BEFORE_0_3: dict[str, Values] = {
    "incremental": {"score-ahead": False},
    "cross-silo": {"site-heads": False},
    "adaptation": {"closed-form-start": False, "even-target": False, "fall-back": False},
}


def unchanged(values: Values, path: Path) -> Values:
    return values


def config_2(values: Values, path: Path) -> Values:
    """A copy of a run's config repeats that run. A key that its owner has deleted takes today's default."""
    is_of_a_run = values.keys() >= _KEYS_OF_EVERY_RUN
    if is_of_a_run and values.keys().isdisjoint(_KEYS_SINCE_0_2):
        return run_config_2(values, path)
    if is_of_a_run:
        implied = _SETTINGS_BEFORE_0_3 | _SCENARIO_SETTINGS_BEFORE_0_3.get(values.get("scenario", ""), {})
        values = _without_new_groups({"written-by": _UNSTATED_WRITER} | implied | values)
    return _without_caution(_without_reading(values))


def run_config_2(values: Values, path: Path) -> Values:
    """Version 2 states every setting."""
    scenario = values.get("scenario", "adaptation" if "target-lr" in values else "incremental")
    implied = _SETTINGS_BEFORE_0_2 | _SCENARIO_SETTINGS_BEFORE_0_2.get(scenario, {})
    implied |= _SETTINGS_BEFORE_0_3 | _SCENARIO_SETTINGS_BEFORE_0_3.get(scenario, {})
    implied |= {"written-by": _UNSTATED_WRITER, "scenario": scenario, "allow-crashes": "quorum" in values}
    options = _OPTIONS_BEFORE_0_2.get(values.get("method", ""), {}) | values.get("options", {})
    return _without_caution(_without_reading(_without_new_groups(implied | values | {"options": options})))


def _without_caution(values: Values) -> Values:
    """fedridge-adapt had a variant that did harm. Its models are like any other's, and its runs go on without it."""
    if values.get("method") != "fedridge-adapt" or "options" not in values:
        return values
    return values | {"options": {key: value for key, value in values["options"].items() if key != "cautious"}}


def _without_new_groups(values: Values) -> Values:
    """In folders, 0.2 found groups only where the user had said so. Today's `auto` looks for them."""
    is_a_folder = values.get("data") and not str(values["data"]).lower().endswith(_MANIFEST_ENDINGS_OF_0_2)
    found_none = is_a_folder and values.get("group-by") == "auto" and "group" not in values.get("layout", "")
    return values | {"group-by": "unknown"} if found_none else values


def _without_reading(values: Values) -> Values:
    """`reading` chose between the readers of 0.1 and 0.2. Now `ignore` keeps out what only the later one found."""
    kept = {key: value for key, value in values.items() if key != "reading"}
    data = str(values.get("data", "")).lower()
    if values.get("reading") == 1 and data and not data.endswith(_MANIFEST_ENDINGS_OF_0_1):
        kept.setdefault("ignore", list(_FILES_UNREAD_BY_0_1))
    return kept


def results_2(values: Values, path: Path) -> Values:
    """0.1 kept no history, so its run counts as one step. It kept the data's fingerprint only in the checkpoint."""
    values = values | {"written_by": _UNSTATED_WRITER}
    if "history" in values:
        return values
    folder = path.absolute().parent
    event = {
        "action": "trained",
        "run": folder.name,
        "method": values.get("method"),
        "versions": ["0.1.0"],
        "domains": values.get("domains"),
        "sites": sorted(values.get("devices", {})) if (folder / "sites.json").exists() else [],
        "classes": values.get("classes", []),
        "privacy": {},
    }
    return {"fingerprints": _fingerprints_in(folder / "checkpoint.safetensors")} | values | {"history": [event]}


def _fingerprints_in(checkpoint: Path) -> dict[str, str]:
    with suppress(OSError, SafetensorError, KeyError), safe_open(checkpoint, "np") as file:
        return {"training": json.loads(file.metadata()["fedshift"])["progress"]["images"]}
    return {}


def metrics_2(values: Values, path: Path) -> Values:
    return values | {"written_by": _UNSTATED_WRITER}


def tensor_header_2(values: Values, path: Path) -> Values:
    """0.1 wrote no checksum, so its files open unchecked."""
    header = {"checksum": None} | values
    if "progress" in values:
        header["progress"] = _progress_2(values["progress"])
    return header


def _progress_2(progress: Values) -> Values:
    """A checkpoint of 0.1 names neither its release, nor the task of each score."""
    scores = [
        score | {"task": place} if score.get("task") is None else score
        for place, score in enumerate(progress["scores"])
    ]
    return {"versions": ["0.1.0"]} | progress | {"scores": scores}


def summary_in(checkpoint: Mapping[str, Any]) -> Any:
    """A closed-form run of 0.1 has no summary.safetensors. The same sums are among its checkpoint's groups."""
    return checkpoint.get("state/statistics")


def enrolment_2(values: Values, path: Path) -> Values:
    """A site on 0.1 did not report its release."""
    reports = {name: {"version": "0.1.0"} | report for name, report in values["reports"].items()}
    return values | {"reports": reports}


def server_bundle_2(values: Values, path: Path) -> Values:
    """0.2 noted here whether later sites would be strict. Now all are."""
    return {key: value for key, value in values.items() if key != "strict"}


def site_bundle_2(values: Values, path: Path) -> Values:
    """`deploy init` wrote `strict = false` and `min-shard = 0`, so neither is a choice of the site's administrator."""
    return {key: value for key, value in values.items() if value or key not in ("strict", "min-shard")}


def was_sent_unkeyed(fingerprint: str, sent_log: Path) -> bool:
    """0.1 and 0.2 sent plain hashes of a site's data. Their runs still know the data by those."""
    return sent_log.exists() and fingerprint.encode() in sent_log.read_bytes()
