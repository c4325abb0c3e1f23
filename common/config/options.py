"""What every group of settings has in common."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict


def dashed(name: str) -> str:
    return name.replace("_", "-")


def split_names(value: Any) -> Any:
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


class MethodOptions(BaseModel):
    """Base class of a method's own settings. Users spell the field `prompt_length` as `prompt-length`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", alias_generator=dashed, populate_by_name=True, allow_inf_nan=False
    )


@dataclass(frozen=True)
class Limit:
    """Annotates a number that would exhaust memory or overflow beyond these bounds.

    It applies to new runs only. So unlike `Field(le=...)`, it can be added or tightened, and stored runs still open.
    """

    most: float = float("inf")
    least: float = float("-inf")
