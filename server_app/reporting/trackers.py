"""Copies of metrics.jsonl for experiment trackers, as a run goes on. See docs/guides/runs.md."""

import hashlib
import importlib.util
import os
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from fedshift.common.config.config import Config
from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError

_PROJECT = "fedshift"
_PRIVATE = (
    "data",
    "init-from",
    "ray-address",
    "target-labels",
    "target-shares",
)  # A tracker may be on another machine.


class Tracker(ABC):
    """`done` rounds were played before. A resumed run goes on as the same run of the tracker."""

    def __init__(self, folder: Path, config: Config, done: int) -> None:
        self.folder = folder
        self.key = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
        self.settings = {key: value for key, value in config.as_table().items() if key not in _PRIVATE}
        self.open(done)

    @abstractmethod
    def open(self, done: int) -> None: ...

    @abstractmethod
    def add(self, scalars: dict[str, float], number: int) -> None: ...

    @abstractmethod
    def close(self, completed: bool) -> None: ...


class _TensorBoard(Tracker):
    def open(self, done: int) -> None:
        """TensorBoard hides what an earlier attempt logged for the later rounds."""
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(self.folder / "tensorboard", purge_step=done + 1)

    def add(self, scalars: dict[str, float], number: int) -> None:
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, number)
        self._writer.flush()

    def close(self, completed: bool) -> None:
        self._writer.close()


class _MLflow(Tracker):
    def open(self, done: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient

        self._client = MlflowClient(os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{self.folder}/mlflow.db")
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        found = self._client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else self._client.create_experiment(name)
        if done and (earlier := self._client.search_runs([experiment], f"tags.fedshift = '{self.key}'")):
            self._run = earlier[0].info.run_id
            self._client.update_run(self._run, "RUNNING")
            return
        self._run = self._client.create_run(
            experiment, tags={"fedshift": self.key}, run_name=self.folder.name
        ).info.run_id
        for key, value in self.settings.items():
            self._client.log_param(self._run, key, value)

    def add(self, scalars: dict[str, float], number: int) -> None:
        for tag, value in scalars.items():
            self._client.log_metric(self._run, re.sub(r"[^\w/-]", "_", tag), value, step=number)

    def close(self, completed: bool) -> None:
        self._client.set_terminated(self._run, "FINISHED" if completed else "FAILED")


class _WeightsAndBiases(Tracker):
    def open(self, done: int) -> None:
        """It gets the settings and the figures, and nothing about the code or the machine."""
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        name_file = self.folder / "wandb-run.txt"
        quiet = wandb.Settings(console="off", disable_git=True, x_disable_meta=True, x_disable_stats=True)
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=self.folder.name,
            id=name_file.read_text() if name_file.exists() else None,
            resume="allow",
            dir=self.folder,
            config=self.settings,
            settings=quiet,
        )
        name_file.write_text(self._run.id)

    def add(self, scalars: dict[str, float], number: int) -> None:
        self._run.log(scalars, step=number, commit=True)

    def close(self, completed: bool) -> None:
        self._run.finish(exit_code=0 if completed else 1)


_TRACKERS: dict[str, type[Tracker]] = {"tensorboard": _TensorBoard, "mlflow": _MLflow, "wandb": _WeightsAndBiases}


def tracker_for(settings: Settings) -> type[Tracker] | None:
    if not (name := settings.tracker or ("tensorboard" if settings.tensorboard else None)):
        return None
    if importlib.util.find_spec(name) is None:
        raise UserError(f"tracker={name} needs its library: pip install 'fedshift[{name}]'")
    return _TRACKERS[name]


def scalars_of(row: dict[str, Any]) -> dict[str, float]:
    """Of a line of metrics.jsonl."""
    scalars = {f"loss/{stage['name']}": stage["loss"] for stage in row["stages"]}
    for stage in row["stages"]:
        scalars |= {f"{stage['name']}/{name}": value for name, value in stage.get("logged", {}).items()}
    scalars |= {f"server/{name}": value for name, value in row.get("logged", {}).items()}
    scalars |= {f"accuracy/{name}": value for name, value in row.get("per_domain", {}).items()}
    scalars |= {"pooled_accuracy": row.get("pooled_accuracy")}
    scalars |= {f"cost/{key}": row[key] for key in ("seconds", "bytes_up", "bytes_down")}
    return {tag: value for tag, value in scalars.items() if value is not None}
