"""The columns of a table in a file: CSV, the first sheet of a workbook, or Parquet."""

import csv
import io
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path

from fedshift.common.errors import UserError
from fedshift.common.text import some
from fedshift.datasets.reading.file_index import FileIndex
from fedshift.datasets.reading.file_types import EXTENSIONS, is_parquet
from fedshift.datasets.tables.columns import SETTING_OF, Column, asked_for, could_serve
from fedshift.datasets.tables.parquet_columns import read_columns
from fedshift.datasets.tables.text_files import read_text

_HEADER_WITHIN = 20  # lines; a title may stand above it
_LARGEST_WORKBOOK = 2**30  # bytes, unpacked

Line = tuple[int, list[str]]


@dataclass
class Table:
    columns: list[Column]
    lines: list[int]  # the number of each row's line


def read_table(file_index: FileIndex, file: Path, needed: tuple[str, ...]) -> Table:
    """The header is the first line with a column for each `needed` role, under any of the usual delimiters."""

    def roles_of(columns: list[Column]) -> list[str]:
        return [role for role in SETTING_OF if could_serve(role, columns, file_index.reading)]

    nearest: list[Column] = []
    for lines in _ways_to_split(file_index, file):
        top = list(islice((line for line in lines if any(line[1])), _HEADER_WITHIN))
        for place, (_, header) in enumerate(top):
            below = top[place + 1 : place + 2] if len(header) > 1 else []
            columns = _columns(header, below)
            if set(needed) <= set(roles_of(columns)) and not any(cell.lower().endswith(EXTENSIONS) for cell in header):
                return _table(file, header, chain(top[place + 1 :], lines))
            nearest = max(nearest, columns, key=lambda each: (len(roles_of(each)), len(each)))
    missing = next((role for role in needed if role not in roles_of(nearest)), needed[0])
    raise UserError(
        f"{file} needs a header row with a column '{asked_for(missing, file_index.reading) or missing}', but its "
        f"columns seem to be: {some([column.name for column in nearest], 20)}. "
        f"Name the right one with --set {missing}-column=NAME."
    )


def _table(file: Path, header: list[str], rest: Iterable[Line]) -> Table:
    repeated = [cell.lower() for cell in header]
    lines = [line for line in rest if any(line[1]) and [cell.lower() for cell in line[1]] != repeated]
    for number, cells in lines:
        if any(cells[len(header) :]):
            raise UserError(
                f"{file}, line {number} has more fields than the header. "
                "Put quotes around a value that holds the delimiter."
            )
    return Table(_columns(header, lines), [number for number, _ in lines])


def _columns(header: list[str], lines: list[Line]) -> list[Column]:
    columns = zip_longest(header, *(cells for _, cells in lines), fillvalue="")
    return [Column(name, values) for name, *values in islice(columns, len(header))]


def _ways_to_split(file_index: FileIndex, manifest: Path) -> Iterator[Iterator[Line]]:
    if manifest.suffix.lower() in (".xls", ".ods"):
        raise UserError(f"{manifest} is in a format that is not read. Save it as .xlsx or as CSV.")
    if is_parquet(manifest):
        rows = zip(*([column.name, *column.values] for column in read_columns([manifest])), strict=True)
        yield enumerate(map(list, rows))
        return
    if zipfile.is_zipfile(manifest):
        yield _tidy(enumerate(_first_sheet(manifest), 1))
        return
    text = read_text(file_index, manifest)
    for delimiter in ",;\t|":
        yield _tidy(_split(manifest, text, delimiter))


def _tidy(lines: Iterable[Line]) -> Iterator[Line]:
    return ((number, [cell.strip(" \t\u00a0\u200b\ufeff") for cell in cells]) for number, cells in lines)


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
