"""Which column of a table has which role. Every kind of table is judged here, by its columns' names and values."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fedshift.common.config.reading import GROUPING_RULES, FileSettings
from fedshift.common.errors import UserError
from fedshift.common.names import spelling_key
from fedshift.common.text import shown, some
from fedshift.datasets.patients.identifiers import holds_repeating_ids
from fedshift.datasets.reading.file_types import EXTENSIONS
from fedshift.datasets.reading.items import split_named

# In the order in which they choose their columns. Each is also the name of a column that has that role beyond doubt.
SETTING_OF = {
    "path": "path-column",
    "label": "label-column",
    "split": "split-column",
    "domain": "domain-column",
    "group": "group-by",
    "client": "client-column",
}
_ID = "(id|ids|no|nr|num|number|code|key|uid|name)?"
# The usual names. For a path or a group, those of an earlier line are preferred.
_USUAL = {
    "path": [
        "path",
        "(file|image|img|relative|full)path",
        "file|filename|image|img|imagename|imagefile|imagefilename|imgname|imageindex",
        "imageid|imgid|isicid|idcode",
        "id|name",
    ],
    "label": ["label", "class|classname|labelname|labels|category|diagnosis|dx|classification|pathology"
              "|findings?(labels?)?", "target"],
    "split": ["split", "set|subset|partition|phase|usage|datasplit"],
    "domain": ["domain", "(site|hospital|center|centre|institution|clinic)(id)?"],
    "group": [f"(patient|pat|subject|subj|participant|person){_ID}|pid|mrn", "group(id)?", f"(case|lesion){_ID}"],
    "client": ["client"],
}  # fmt: skip
_NO_COLUMN = "none"
_FEW_ROWS = 10


class Column(NamedTuple):
    name: str
    values: Sequence[str]
    kind: Literal["text", "classes", "images"] = "text"  # where the table itself says so

    @property
    def key(self) -> str:
        return spelling_key(self.name)


@dataclass
class Choice:
    columns: dict[str, Column] = field(default_factory=dict)  # by role
    doubts: dict[str, str] = field(default_factory=dict)  # for each role that the user must settle: how

    def settled(self, source: object, roles: Sequence[str] = tuple(SETTING_OF)) -> dict[str, Column]:
        """The columns of these roles."""
        if doubts := [self.doubts[role] for role in roles if role in self.doubts]:
            raise UserError(f"In {shown(source)}, {doubts[0]}")
        return {role: column for role, column in self.columns.items() if role in roles}


def asked_for(role: str, settings: FileSettings) -> str | None:
    """The column that the user has named for the role, or `none`."""
    if role != "group":
        return getattr(settings, f"{role}_column")
    if settings.group_by in GROUPING_RULES:
        return None if settings.group_by == "auto" else _NO_COLUMN
    return settings.group_by


def refuse_named_columns(settings: FileSettings, form: str) -> None:
    """For data that is read without a table."""
    for role in ("path", "label", "split", "domain", "client"):
        if (asked := asked_for(role, settings)) not in (None, _NO_COLUMN):
            raise UserError(
                f"{SETTING_OF[role]}={shown(asked)} names a table's column, but this data is read as {form}. "
                "Give the table itself as the data, or leave that setting out."
            )


def could_serve(role: str, columns: Sequence[Column], settings: FileSettings) -> list[Column]:
    """Those that the user names, or else those with a usual name or with telling values."""
    if asked := asked_for(role, settings):
        return [column for column in columns if column.key == spelling_key(asked)]
    if role == "path" and (images := [column for column in columns if column.kind == "images"]):
        return [column for column in images if column.key == "image"] or images
    by_name = [[column for column in columns if re.fullmatch(names, column.key)] for names in _USUAL[role]]
    if role == "path":
        return next(filter(None, [*by_name[:-1], list(filter(_holds_file_names, columns)), by_name[-1]]), [])
    return [column for named in by_name for column in named]


def choose_columns(columns: Sequence[Column], settings: FileSettings) -> Choice:
    """No column gets two roles. Those that the user has named are given out first."""
    choice = Choice()
    for role in sorted(SETTING_OF, key=lambda role: asked_for(role, settings) is None):
        free = [column for column in columns if not any(column is taken for taken in choice.columns.values())]
        if asked_for(role, settings):
            candidates = could_serve(role, free, settings)
        else:
            candidates = _candidates(role, free, choice, settings)
        if doubt := _doubt(role, candidates, columns, settings):
            choice.doubts[role] = doubt
        elif candidates:
            choice.columns[role] = candidates[0]
        elif role == "group" and settings.group_by == "auto" and (doubt := _unnamed_patients(free, choice)):
            choice.doubts[role] = doubt
    return choice


def _candidates(role: str, free: list[Column], choice: Choice, settings: FileSettings) -> list[Column]:
    named = could_serve(role, free, settings)
    if role == "path":
        return named
    if role == "group":
        return _distinct(_group_candidates(named, choice.columns.get("label")))
    if exact := [column for column in named if column.key == role]:
        return exact
    if role == "split":  # A column called `set` or `phase` may be about anything.
        named = [column for column in named if any(map(split_named, set(column.values)))]
    if role == "label" and not named:
        named = [column for column in free if column.kind == "classes" and not _has_a_usual_name(column)]
    return _distinct([column for column in named if len(set(column.values)) > 1] or named)


def _group_candidates(named: list[Column], label: Column | None) -> list[Column]:
    """A column called `group` may be a diagnosis or a trial's arm. It yields to patients unless it only joins a few."""
    filled = [column for column in named if any(column.values)]
    patients, vague, finer = ([each for each in filled if re.fullmatch(names, each.key)] for names in _USUAL["group"])
    if label and len(label.values) >= _FEW_ROWS:
        vague = [column for column in vague if not _divide_alike(column, label)]
    vague = [column for column in vague if all(_joins_a_few(column, patient) for patient in patients)]
    coarsest = sorted(finer, key=lambda column: len(set(column.values)))[:1]
    return vague or patients or coarsest or [column for column in named if not any(column.values)][:1]


def _joins_a_few(group: Column, patient: Column) -> bool:
    """Whether it keeps every patient whole, and has at least half as many values."""
    pairs = {pair for pair in zip(patient.values, group.values, strict=True) if pair[0]}
    patients, groups = Counter(each for each, _ in pairs), {each for _, each in pairs}
    return max(patients.values()) == 1 and 2 * len(groups) >= len(patients)


def _distinct(columns: list[Column]) -> list[Column]:
    """Columns that say the same, such as a class's name and its number, leave no doubt."""
    return columns[:1] + [column for column in columns[1:] if not _divide_alike(column, columns[0])]


def _divide_alike(first: Column, second: Column) -> bool:
    pairs = set(zip(first.values, second.values, strict=True))
    return len(pairs) == len(set(first.values)) == len(set(second.values))


def _has_a_usual_name(column: Column) -> bool:
    return any(re.fullmatch(names, column.key) for lines in _USUAL.values() for names in lines)


def _holds_file_names(column: Column) -> bool:
    return 2 * sum(value.lower().endswith(EXTENSIONS) for value in column.values) > len(column.values)


def _doubt(role: str, candidates: list[Column], columns: Sequence[Column], settings: FileSettings) -> str | None:
    asked, setting = asked_for(role, settings), SETTING_OF[role]
    if not candidates and asked not in (None, _NO_COLUMN):
        if could_serve(role, columns, settings):
            return f"{setting} names the column '{asked}', which another setting names too. No column has two roles."
        if role != "group":  # That may be a DICOM tag.
            return (
                f"there is no column '{asked}', which {setting} names. It has: {some([c.name for c in columns], 20)}."
            )
    if len({column.key for column in candidates}) < len(candidates):
        return f"there are two columns named '{candidates[0].name.lower()}'."
    if len(candidates) > 1:
        names = " or ".join(shown(column.name) for column in candidates)
        return "\n".join([f"{names} may be the {role}. Choose one:", *(_offer(setting, each) for each in candidates)])
    return None


def _unnamed_patients(free: list[Column], choice: Choice) -> str | None:
    labels = choice.columns["label"].values if "label" in choice.columns else None
    suspects = [column for column in free if column.kind == "text" and holds_repeating_ids(column.values, labels)]
    if not suspects:
        return None
    return "\n".join(
        [
            f"'{shown(suspects[0].name)}' holds ids that repeat, so it may name the patients. Choose one:",
            *(_offer("group-by", column) for column in suspects),
            "  --set group-by=none  if each image is of another patient",
            "  --set group-by=unknown  if the patients are not known",
        ]
    )


def _offer(setting: str, column: Column) -> str:
    values = dict.fromkeys(filter(None, column.values))
    return f"  --set {shlex.quote(f'{setting}={shown(column.name)}')}  has {len(values):,} value(s): {some(values, 3)}"
