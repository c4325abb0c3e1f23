"""results.json. docs/guides/runs.md describes its keys. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from fedshift.common.errors import UserError
from fedshift.common.results.choice import Choice
from fedshift.common.results.comparison import SiteComparison
from fedshift.common.results.evidence import Evidence
from fedshift.common.results.history import Event
from fedshift.common.results.scores import Evaluation
from fedshift.common.storage import formats
from fedshift.common.storage.files import read_json, write_json
from fedshift.common.text import counted

RESULTS_FILE = "results.json"
BY_IMAGE = "scores by image"  # one of a run's flaws


class Accuracy(BaseModel):
    """The model's accuracy after one round."""

    pooled_accuracy: float
    per_domain: dict[str, float]  # empty if the scores were masked
    images: dict[str, int] = {}
    ahead: dict[str, float] = {}  # on the domains that are yet to come
    untrained: dict[str, float] = {}  # after the first task: what the network scored on those before any training
    unscored_sites: dict[str, str] = {}  # site -> reason
    # With a site held out: at the other sites, and at that one.
    seen_accuracy: float | None = None
    unseen_accuracy: float | None = None

    # In a task that brings new classes: on their images, and on those of the classes before them.
    new_classes_accuracy: float | None = None
    old_classes_accuracy: float | None = None

    task: int = 0  # in a checkpoint, since a task may go unscored

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True, exclude={"task"})


class TaskAccuracy(Accuracy):
    """The accuracy at the end of a task."""

    domain: str
    mean_accuracy: float | None = None


class Results(BaseModel, extra="allow"):
    """A key that does not apply to a run is absent from its file."""

    status: str
    method: str
    scenario: str
    dataset: str
    seed: int
    domains: tuple[str, ...]
    classes: tuple[str, ...] = ()
    class_tasks: tuple[int, ...] = ()
    earlier_domains: tuple[str, ...] = ()

    scored_on: str = "target"
    steps: list[TaskAccuracy] = []
    avg: float | None = None
    last: float | None = None
    forgetting: float | None = None
    backward_transfer: float | None = None
    forward_transfer: float | None = None
    target: str | None = None
    target_accuracy: float | None = None
    hold_out: str | None = None
    seen_accuracy: float | None = None
    unseen_accuracy: float | None = None

    evaluation: Evaluation | None = None
    site_heads: list[str] = []  # the sites whose own heads `evaluation` and the last step are scored with
    shared_evaluation: Evaluation | None = None  # without those
    comparison: dict[str, SiteComparison] = {}
    evidence: Evidence | None = None
    choice: Choice | None = None
    history: list[Event] = []

    seconds: float = 0.0
    bytes_up: int = 0
    bytes_down: int = 0
    bytes: dict[str, dict[str, int]] = {}  # of training, by direction and record
    devices: dict[str, str] = {}
    dropped_replies: int = 0
    withheld_images: int = 0
    unused_images: int = 0
    warnings: list[str] = []
    privacy: dict[str, Any] = {}
    fingerprints: dict[str, str] = {}


def write_results(folder: Path, results: Mapping[str, Any]) -> None:
    write_json(folder / RESULTS_FILE, formats.RESULTS, results)


def read_results(folder: Path) -> dict[str, Any]:
    path = folder / RESULTS_FILE
    if not path.is_file():
        raise UserError(f"{folder} is not a run folder: it has no {RESULTS_FILE}.")
    return read_json(path, formats.RESULTS)


def load_results(folder: Path) -> Results:
    try:
        return Results.model_validate(read_results(folder))
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise UserError(f"{folder / RESULTS_FILE} is damaged: its '{key}' is missing or wrong.") from None


def history_of(folder: Path) -> list[Event]:
    """A site's own copy of a model may have no results."""
    return load_results(folder).history if (folder / RESULTS_FILE).exists() else []


def mark_ended(folder: Path, status: str, reason: str) -> None:
    """Record that a run which was under way has `failed` or was `stopped`."""
    if (folder / RESULTS_FILE).is_file() and (results := read_results(folder))["status"] == "running":
        write_results(folder, results | {"status": status, "reason": reason})


def flaws(runs: Sequence[Results]) -> list[str]:
    """What nobody should read these runs' figures without. Each count is that of the worst run."""
    found = []
    if count := max(run.dropped_replies for run in runs):
        found.append(f"{counted(count, 'reply')} dropped")
    if count := max(run.withheld_images for run in runs):
        found.append(f"{counted(count, 'image')} withheld")
    if absent := sorted({site for run in runs for event in run.history[-1:] for site in event.absent}):
        found.append(f"nothing from {', '.join(absent)}")
    if count := max(run.unused_images for run in runs):
        found.append(f"{counted(count, 'image file')} not used")
    if any(run.evaluation and run.evaluation.by_image for run in runs):
        found.append(BY_IMAGE)
    return found
