"""What every group of settings has in common."""

from dataclasses import dataclass
from enum import StrEnum
from types import NoneType
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field


def dashed(name: str) -> str:
    return name.replace("_", "-")


def split_names(value: Any) -> Any:
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


class MethodOptions(BaseModel):
    """Base class of a method's own settings. Users spell the field `prompt_length` as `prompt-length`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", alias_generator=dashed, populate_by_name=True, allow_inf_nan=False
    )


class SettingGroup(BaseModel):
    """Common settings that belong together. The docstring introduces them in docs/reference/settings.md."""

    model_config = MethodOptions.model_config


class Role(StrEnum):
    RESUME = "may change on resume"
    SITE = "a real site's own"
    KEPT = "kept under `--init-from`"
    INTERNAL = "not set by hand"
    SAME_ROW = "same row"  # A report averages runs that differ in it, or tells them apart in another way.


def setting(default: Any, description: str, *roles: Role, **bounds: Any) -> Any:
    """The field of a common setting. Presets supply one whose default is `...`."""
    return Field(default, description=description, json_schema_extra={"roles": list(roles)}, **bounds)


def roles_of(model: type[BaseModel]) -> dict[str, list[Role]]:
    extras: dict[str, Any] = {dashed(name): field.json_schema_extra for name, field in model.model_fields.items()}
    return {key: extra["roles"] for key, extra in extras.items()}


def keys_of(model: type[BaseModel]) -> set[str]:
    return {dashed(name) for name in model.model_fields}


def unset_values(model: type[BaseModel]) -> dict[str, Any]:
    """What a key that a stored config leaves out stands for, whatever its default is: None, or no names."""
    types = {dashed(name): field.annotation for name, field in model.model_fields.items()}
    empty: dict[str, Any] = {key: () for key, kind in types.items() if get_origin(kind) is tuple}
    return empty | {key: None for key, kind in types.items() if NoneType in get_args(kind)}


@dataclass(frozen=True)
class Limit:
    """Annotates a number that would exhaust memory or overflow beyond these bounds.

    It applies to new runs only. So unlike `Field(le=...)`, it can be added or tightened, and stored runs still open.
    """

    most: float = float("inf")
    least: float = float("-inf")


@dataclass(frozen=True)
class Before:
    """Annotates an option that a method's author has added, with its value for runs that were stored without it."""

    value: Any


def values_before(model: type[BaseModel]) -> dict[str, Any]:
    marks = [(name, mark) for name, field in model.model_fields.items() for mark in field.metadata]
    return {dashed(name): mark.value for name, mark in marks if isinstance(mark, Before)}
