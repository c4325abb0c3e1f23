"""The settings that say how a user's files are read. docs/guides/data.md explains them."""

import codecs
from typing import Literal

from pydantic import field_validator

from fedshift.common.config.options import Role, SettingGroup, setting, split_names

LEVELS = ("domain", "split", "class", "group", "any")
GROUPING_RULES = ("auto", "folder", "none", "unknown")  # Any other value of `group-by` is a column or a DICOM tag.
_OF_FILES = Role.SITE, Role.SAME_ROW  # If they matter, the data's fingerprints differ.


class FileSettings(SettingGroup):
    """How one collection of files is read."""

    layout: str | None = setting(
        None, "What each [level of folders](data.md#when-the-names-leave-doubt) is.", *_OF_FILES
    )
    ignore: tuple[str, ...] = setting((), "Names to [pass over](data.md#files-that-are-not-used).", *_OF_FILES)
    encoding: str | None = setting(None, "The encoding of a [manifest](data.md#a-manifest).", *_OF_FILES)
    path_column: str | None = setting(None, "The table's column of paths.", *_OF_FILES)
    label_column: str | None = setting(None, "The table's column of labels.", *_OF_FILES)
    domain_column: str | None = setting(None, "The table's column of domains.", *_OF_FILES)
    split_column: str | None = setting(None, "The table's column of splits.", *_OF_FILES)
    client_column: str | None = setting(None, "The table's column of simulated clients.", *_OF_FILES)
    group_by: str = setting(
        "auto",
        "What [names the patients](study.md#groups): a column, a DICOM tag, `folder`, `none` or `unknown`.",
        Role.KEPT,
        *_OF_FILES,
        min_length=1,
    )
    allow: tuple[Literal["masks", "odd-labels", "parted-groups", "missing-groups", "missing-splits"], ...] = setting(
        (),
        "What to [accept in the data](data.md#what-stops-a-run), although it usually spoils the figures.",
        *_OF_FILES,
    )
    frames: int = setting(
        4,
        "How many frames are read of a [cine loop or a stack](data.md#images). 0 refuses such files.",
        *_OF_FILES,
        ge=0,
        le=256,
    )
    skip_unreadable: bool = setting(False, "Leave out unreadable images, instead of stopping.", *_OF_FILES)

    _split_patterns = field_validator("ignore", "allow", mode="before")(split_names)

    @field_validator("layout")
    @classmethod
    def _is_a_layout(cls, layout: str | None) -> str | None:
        levels = layout.split("/") if layout is not None else []
        if any(level not in LEVELS or (level != "any" and levels.count(level) > 1) for level in levels):
            raise ValueError(
                "name each level of folders as domain, split, class, group or any, as in domain/split/class"
            )
        return layout

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, encoding: str | None) -> str | None:
        try:
            return encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError("name an encoding that Python knows, such as utf-8, cp1251 or shift_jis") from None


class Reading(FileSettings):
    """How files are read."""

    classes: tuple[str, ...] = setting((), "Use only these classes, in this label order.")
    split_lists: bool = setting(True, "Follow the [split lists](data.md#the-catalogue) that lie with the images.")
    join_copies: bool = setting(
        True, "Keep [copies of an image](study.md#copies) on one side of every split.", Role.KEPT, Role.SAME_ROW
    )
    fit: Literal["stretch", "pad", "crop"] = setting(
        "stretch", "How an [image](data.md#images) becomes a square: `stretch`, `pad` or `crop`.", Role.KEPT
    )
    pixel_rule: int = setting(
        3,
        "The version of the [rule for 16-bit files](data.md#images).",
        Role.INTERNAL,
        Role.KEPT,
        Role.SAME_ROW,
        ge=1,
        le=3,
    )

    _split_classes = field_validator("classes", mode="before")(split_names)
