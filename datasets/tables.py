"""The rows of a manifest, from a CSV file or the first sheet of a workbook, under our names for the columns."""

import csv
import io
import math
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from fedshift.common.errors import UserError
from fedshift.common.names import spelling_key
from fedshift.common.text import some
from fedshift.datasets.items import split_named
from fedshift.datasets.survey import Survey

# The usual names of each column. A name in an earlier group is preferred; two in one group are a doubt.
_USUAL = {
    "path": [
        "path",
        "filepath imagepath imgpath relativepath fullpath",
        "file filename image img imagename imagefile imagefilename imgname imageindex",
        "imageid imgid isicid idcode",
        "id name",
    ],
    "label": [
        "label",
        "class classname labelname labels category diagnosis dx finding classification pathology",
        "target",
    ],
    "domain": ["domain", "site hospital center centre institution clinic siteid hospitalid centerid"],
    "split": ["split", "set subset partition phase usage datasplit"],
    "group": ["group", "groupid", "patientid", "patient", "subjectid", "subject", "lesionid", "lesion", "caseid"],
}
_NO_COLUMN = "none"
_HEADER_WITHIN = 20  # lines; a title may stand above it
_LARGEST_WORKBOOK = 2**30  # bytes, unpacked

Line = tuple[int, list[str]]


@dataclass
class Table:
    columns: dict[str, str]  # from our name to the file's
    rows: list[tuple[int, dict[str, str]]]  # each with the number of its line


def read_table(survey: Survey, manifest: Path, needed: tuple[str, ...]) -> Table:
    """Of several delimiters, the one counts under which a header appears."""
    nearest: list[str] = []
    for lines in _ways_to_split(survey, manifest):
        for _, cells in islice(lines, _HEADER_WITHIN):
            matches = {role: _matches(survey, role, cells) for role in _USUAL}
            if all(matches[role] for role in needed):
                return _table(survey, manifest, cells, matches, lines)
            nearest = max(nearest, cells, key=lambda row: (_resemblance(survey, row), len(row)))
    missing = next(role for role in needed if not _matches(survey, role, nearest))
    asked = _asked(survey, missing) or missing
    raise UserError(
        f"{manifest} needs a header row with a column '{asked}', but its columns seem to be: {some(nearest, 20)}. "
        f"Name the right one with --set {missing}-column=NAME."
    )


def _resemblance(survey: Survey, cells: list[str]) -> int:
    return sum(bool(_matches(survey, role, cells)) for role in _USUAL)


def _asked(survey: Survey, role: str) -> str | None:
    """The column that the user has named for the role."""
    if role != "group":
        return getattr(survey.reading, f"{role}_column")
    return {"auto": None, "folder": _NO_COLUMN}.get(survey.reading.group_by, survey.reading.group_by)


def _matches(survey: Survey, role: str, header: list[str]) -> list[int]:
    """The places of the columns that may have this role."""
    keys = [spelling_key(cell) for cell in header]
    if asked := _asked(survey, role):
        return [place for place, key in enumerate(keys) if key == spelling_key(asked)]
    for group in _USUAL[role]:
        if places := [place for place, key in enumerate(keys) if key in group.split()]:
            return places
    return []


def _table(
    survey: Survey, manifest: Path, header: list[str], matches: dict[str, list[int]], rest: Iterable[Line]
) -> Table:
    repeated = [cell.lower() for cell in header]
    lines = [line for line in rest if any(line[1]) and [cell.lower() for cell in line[1]] != repeated]
    for number, cells in lines:
        if any(cells[len(header) :]):
            raise UserError(
                f"{manifest}, line {number} has more fields than the header. "
                "Put quotes around a value that holds the delimiter."
            )
        cells += [""] * (len(header) - len(cells))
    if not survey.reading.split_column:  # A column called `set` or `phase` may be about anything.
        matches["split"] = [
            place for place in matches["split"] if repeated[place] == "split" or _holds_splits(lines, place)
        ]
    for role, places in matches.items():
        _require_one(survey, manifest, role, [header[place] for place in places], header)
    chosen = {role: places[0] for role, places in matches.items() if places}
    rows = [(number, {role: cells[place] for role, place in chosen.items()}) for number, cells in lines]
    return Table({role: header[place] for role, place in chosen.items()}, rows)


def _holds_splits(lines: list[Line], place: int) -> bool:
    return any(split_named(cells[place]) for _, cells in lines)


def _require_one(survey: Survey, manifest: Path, role: str, names: list[str], header: list[str]) -> None:
    asked = _asked(survey, role)
    setting = "group-by" if role == "group" else f"{role}-column"
    if not names and asked not in (None, _NO_COLUMN):
        raise UserError(f"{manifest} has no column '{asked}', which {setting} names. It has: {some(header, 20)}.")
    if len(set(map(spelling_key, names))) < len(names):
        raise UserError(f"{manifest} has two columns named '{names[0].lower()}'.")
    if len(names) > 1:
        raise UserError(f"In {manifest}, {' or '.join(names)} may be the {role}. Choose with --set {setting}=NAME.")


def _ways_to_split(survey: Survey, manifest: Path) -> Iterator[Iterator[Line]]:
    if manifest.suffix.lower() in (".xls", ".ods"):
        raise UserError(f"{manifest} is in a format that is not read. Save it as .xlsx or as CSV.")
    if zipfile.is_zipfile(manifest):
        yield _tidy(enumerate(_first_sheet(manifest), 1))
        return
    text = _text(survey, manifest)
    for delimiter in ",;\t|":
        yield _tidy(_split(manifest, text, delimiter))


def _tidy(lines: Iterable[Line]) -> Iterator[Line]:
    return ((number, [cell.strip(" \t\u00a0\u200b\ufeff") for cell in cells]) for number, cells in lines)


def _text(survey: Survey, manifest: Path) -> str:
    asked = survey.reading.encoding
    decoded = _decode(manifest.read_bytes(), [asked] if asked else ["utf_8", "utf_16", "cp1252"])
    advice = "Name its encoding, as in --set encoding=cp1251, or save it as CSV in UTF-8."
    if decoded is None:
        raise UserError(f"{manifest} is not text in {asked or 'Unicode or Windows-1252'}. {advice}")
    if not asked and decoded.encoding == "cp1252" and not str(decoded).isascii():
        survey.notes.append(
            f"{manifest} is not Unicode, so Windows-1252 is assumed. Its names may look wrong. {advice}"
        )
    return str(decoded)


def _decode(content: bytes, encodings: list[str]) -> CharsetMatch | None:
    """Valid Unicode is taken however odd its words look."""
    valid = from_bytes(content, cp_isolation=encodings, threshold=math.inf)
    return min(valid, key=lambda match: match.encoding == "cp1252", default=None)


def _split(manifest: Path, text: str, delimiter: str) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{manifest}, line {reader.line_num}: {error}.") from error


def _first_sheet(manifest: Path) -> list[list[str]]:
    """A formula gives the value that was saved with it."""
    from openpyxl import load_workbook

    with zipfile.ZipFile(manifest) as zipped:
        if sum(member.file_size for member in zipped.infolist()) > _LARGEST_WORKBOOK:
            raise UserError(f"{manifest} unpacks to more than the limit of 1 GiB. Save its first sheet as CSV.")
    try:
        with manifest.open("rb") as file:
            sheet = load_workbook(file, read_only=True, data_only=True).worksheets[0]
            sheet.reset_dimensions()  # Some programs state them wrongly.
            return [["" if cell is None else str(cell) for cell in row] for row in sheet.iter_rows(values_only=True)]
    except Exception as error:  # openpyxl passes on the errors of its zip and XML readers.
        raise UserError(f"Cannot read {manifest} as a workbook: {type(error).__name__}: {error}") from error
