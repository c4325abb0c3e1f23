"""What the adaptation benchmarks share: their sets, one run with its figures, and a record that two processes fill."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from sklearn.metrics import accuracy_score, recall_score, roc_auc_score
from torch import Tensor

from fedshift.client_app.runtime.simulated import SimulatedRuntime
from fedshift.common.config.config import Config
from fedshift.common.config.request import Request
from fedshift.common.config.resolve import Job, resolve
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.storage.tensor_files import load_tensors
from fedshift.launch.engines.inline import InlineGrid
from fedshift.model.adapt import adapt
from fedshift.server_app.reporting.observer import Silent
from fedshift.server_app.run import serve
from fedshift.strategies import find_method

RECORDS = Path(__file__).resolve().parent.parent / "records"
# Each is read as a user's own images, so it gets the defaults.
SETS = {
    "Ultrasound": ("breast-ultrasound/manifest.csv", ["breast_usg", "bus_uclm", "busi"]),
    "HAM10000": ("ham10000/manifest.csv", ["rosendahl", "vidir_modern", "vidir_molemax", "vienna_dias"]),
    "PACS": ("pacs", ["art_painting", "cartoon", "photo", "sketch"]),
    "Office-Caltech10": ("office-caltech10", ["amazon", "caltech", "dslr", "webcam"]),
    "Blood cells": ("blood-cells/manifest.csv", ["barcelona", "bccd", "cellavision_blog", "jiangxi_tecom"]),
}


def configured(settings: dict[str, Any]) -> Config:
    return resolve(Request([{"threads": 1, **settings}]), find_method)


def figures(logits: Tensor, labels: np.ndarray) -> dict[str, Any]:
    predicted = logits.argmax(1).numpy()
    recalls = 100 * recall_score(labels, predicted, labels=np.unique(labels), average=None)
    found = {"accuracy": 100 * accuracy_score(labels, predicted), "balanced": recalls.mean()}
    if logits.shape[1] == len(recalls) == 2:
        found["auc"] = roc_auc_score(labels, logits[:, 1] - logits[:, 0])
    return {name: round(float(value), 3) for name, value in found.items()} | {"recalls": recalls.round(1).tolist()}


def outcome(settings: dict[str, Any]) -> dict[str, Any]:
    """One run. Its start, its adapted model and the one that it delivered are scored on the whole target."""
    config = configured(settings)
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch, "run"))
        choice = serve(InlineGrid(), Job(config, folder.path, resume=False), Silent()).get("choice", {})
        adapted = RunFolder(folder.not_delivered) if choice.get("delivered") == "start" else folder
        files = {"start": folder.start, "adapted": adapted.model, "delivered": folder.model}
        return {"reason": choice.get("reason")} | _scored(config, settings["target"], files)


def _scored(config: Config, target: str, files: dict[str, Path]) -> dict[str, Any]:
    site = SimulatedRuntime(config)
    labels = site.corpus.domains[target].labels
    images = site.images({target: np.arange(len(labels))}, labelled=False)
    model = site.fresh_model()
    found = {}
    for name, file in files.items():
        model.load_state_dict(load_tensors(file)[0])
        found[name] = figures(images.outputs(model), labels)
    return found


def adapted_alone(data: Path, target: str, sources: list[str]) -> dict[str, Any]:
    """`fedshift adapt` of the sources' `fedridge` model, in a set whose domains are folders beside its manifest."""
    config = configured({"method": "fedridge", "scenario": "cross-silo", "data": str(data), "domains": sources})
    with tempfile.TemporaryDirectory() as scratch:
        trained, new = RunFolder(Path(scratch, "sources")), RunFolder(Path(scratch, "new"))
        serve(InlineGrid(), Job(config, trained.path, resume=False), Silent())
        choice = adapt(trained.path, data.parent / target, new.path, {"threads": 1}).choice
        assert choice is not None
        adapted = RunFolder(new.not_delivered) if choice.delivered == "start" else new
        files = {"start": trained.model, "adapted": adapted.model, "delivered": new.model}
        everyone = configured({"method": "fedridge", "scenario": "cross-silo", "data": str(data)})
        return {"reason": choice.reason} | _scored(everyone, target, files)


def keep(record: str, key: str, value: Any) -> None:
    file = RECORDS / f"{record}.json"
    with FileLock(Path(tempfile.gettempdir(), f"fedshift-{record}.lock")):
        kept = (json.loads(file.read_text()) if file.exists() else {}) | {key: value}
        lines = [f"{json.dumps(name)}: {json.dumps(kept[name])}" for name in sorted(kept)]
        file.write_text("{\n" + ",\n".join(lines) + "\n}\n")
