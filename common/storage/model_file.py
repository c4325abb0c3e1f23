"""A model's file: its weights, and what is needed to use them."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from fedshift.common.errors import UserError
from fedshift.common.evaluation.calibration import Calibration
from fedshift.common.models.architecture import Architecture
from fedshift.common.protocol.records import Tensors
from fedshift.common.storage.tensor_files import load_tensors, save_tensors


class ModelHeader(BaseModel, frozen=True):
    classes: tuple[str, ...]
    architecture: Architecture
    local: tuple[str, ...] = ()  # the weights that the file lacks, because each site keeps its own
    calibration: Calibration | None = None
    site_calibrations: dict[str, Calibration] = {}  # Each takes the place of that one at its site.


def save_model(path: Path, weights: Tensors, header: ModelHeader) -> None:
    used = {name for name, value in header if value}
    save_tensors(path, weights, **header.model_dump(include=used))


def load_model(path: Path) -> tuple[Tensors, ModelHeader]:
    weights, header = load_tensors(path)
    try:
        return weights, ModelHeader.model_validate(header)
    except ValidationError as error:
        raise UserError(f"{path} is damaged or not a model: {error}") from error
