"""All that the server needs to go on after a round, in one file that is replaced atomically."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedshift.common.errors import UserError
from fedshift.common.method import Server
from fedshift.common.record.tensor_files import load_groups, save_groups
from fedshift.common.wire import WEIGHTS, mismatch

_STATE = "state/"


class Progress(BaseModel):
    method: str
    images: str  # a fingerprint of the data
    frozen: str  # a fingerprint of the backbone's frozen part
    rounds: int = 0
    scores: list[dict[str, Any]] = []  # one for each finished task that could be scored
    seconds: float = 0.0
    bytes_up: int = 0
    bytes_down: int = 0
    dropped_replies: int = 0
    devices: dict[str, str] = {}


def save_checkpoint(path: Path, server: Server, progress: Progress) -> None:
    state = {f"{_STATE}{name}": tensors for name, tensors in server.state.items()}
    save_groups(path, {WEIGHTS: server.weights, **state}, progress=progress.model_dump())


def restore_checkpoint(path: Path, server: Server, fresh: Progress) -> Progress:
    groups, header = load_groups(path)
    progress, weights = Progress.model_validate(header["progress"]), groups.pop(WEIGHTS)
    if progress.method != fresh.method:
        raise UserError(f"This run began with {progress.method}, so it cannot resume with {fresh.method}.")
    if progress.images != fresh.images:
        raise UserError("The images or their labels have changed since this run began, so it cannot resume.")
    if progress.frozen != fresh.frozen:
        raise UserError("The backbone's weights have changed since this run began, so it cannot resume.")
    if problem := mismatch(weights, server.weights):
        raise UserError(f"The checkpoint does not fit the network of {fresh.method}: {problem}.")
    server.weights, server.state = weights, {name.removeprefix(_STATE): group for name, group in groups.items()}
    return progress
