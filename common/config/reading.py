"""The settings that say how a user's files are read. docs/data.md describes them."""

import codecs
from typing import Literal

from pydantic import BaseModel, Field, field_validator

from fedshift.common.config.options import MethodOptions, split_names

LEVELS = ("domain", "split", "class", "any")


class FileSettings(BaseModel):
    """They describe one collection of files, so each real site has its own."""

    model_config = MethodOptions.model_config

    layout: str | None = None
    ignore: tuple[str, ...] = ()
    encoding: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    domain_column: str | None = None
    split_column: str | None = None
    skip_unreadable: bool = False

    _split_patterns = field_validator("ignore", mode="before")(split_names)

    @field_validator("layout")
    @classmethod
    def _is_a_layout(cls, layout: str | None) -> str | None:
        levels = layout.split("/") if layout is not None else []
        if any(level not in LEVELS or (level != "any" and levels.count(level) > 1) for level in levels):
            raise ValueError("name each level of folders as domain, split, class or any, as in domain/split/class")
        return layout

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, encoding: str | None) -> str | None:
        try:
            return encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError("name an encoding that Python knows, such as utf-8, cp1251 or shift_jis") from None


class Reading(FileSettings):
    """A run stores the version of each rule, so that it goes on reading its data as it began."""

    classes: tuple[str, ...] = ()
    split_lists: bool = True
    reading: int = Field(2, ge=1, le=2)
    pixel_rule: int = Field(2, ge=1, le=2)
    fit: Literal["stretch", "pad", "crop"] = "stretch"

    _split_classes = field_validator("classes", mode="before")(split_names)
