"""Reading a CSV manifest with the columns path, label, domain and, optionally, split."""

import csv
import io
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from charset_normalizer import from_bytes

from fedshift.common.errors import UserError
from fedshift.common.names import spelling_key
from fedshift.datasets.items import Item, Listing, files_below, in_folder_order, is_image

_REQUIRED = ("path", "label", "domain")
_HEADER_WITHIN = 20  # lines; a title may stand above it


def list_manifest(manifest: Path) -> Listing:
    domains: dict[str, list[Item]] = {}
    lines: dict[str, int] = {}
    spellings: dict[str, str] = {}  # A domain keeps the first of its spellings.
    for line, row in _rows(manifest):
        where, split = f"{manifest}, line {line}", row.get("split", "").lower()
        if empty := [column for column in ("path", "domain") if not row[column]]:
            raise UserError(f"{where}: the {empty[0]} is empty. Fill it in, or remove the row.")
        if hidden := [column for column in ("label", "domain") if any(char < " " for char in row[column])]:
            raise UserError(f"{where}: the {hidden[0]} {row[hidden[0]]!r} holds a control character. Remove it.")
        if split not in ("", "train", "test"):
            raise UserError(f"{where}: the split is '{row['split']}'. It must be train, test or empty.")
        label, domain = (unicodedata.normalize("NFC", row[column]) for column in ("label", "domain"))
        domain = spellings.setdefault(spelling_key(domain), domain)
        path = _locate(manifest.parent, row["path"])
        for file in [file for file in files_below(path) if is_image(file)] if Path(path).is_dir() else [path]:
            if lines.setdefault(file, line) != line:
                raise UserError(f"{where}: {row['path']} is already listed on line {lines[file]}.")
            domains.setdefault(domain, []).append(Item(file, label or None, split == "test"))
    if not domains:
        raise UserError(f"{manifest} lists no images.")
    return {name: in_folder_order(items).copy for name, items in domains.items()}


def _locate(folder: Path, written: str) -> str:
    """A manifest may have been written on Windows, or on a system that composes accents differently."""
    forms = [written, *(unicodedata.normalize(form, written.replace("\\", "/")) for form in ("NFC", "NFD"))]
    paths = [os.path.normpath(folder / form) for form in forms]
    return next((path for path in paths if os.path.lexists(path)), paths[0])


def _rows(manifest: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows below the header, by column name. The delimiter is the one under which a header appears."""
    if (
        decoded := from_bytes(manifest.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    ) is None:
        raise UserError(f"{manifest} is not text. Save it as CSV in UTF-8.")
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(str(decoded), newline=None), delimiter=delimiter, skipinitialspace=True)
        header: list[str] = []
        try:
            for cells in ([cell.strip(" \t\u00a0\u200b\ufeff") for cell in row] for row in reader):
                if not header and reader.line_num > _HEADER_WITHIN:
                    break
                if (names := [cell.lower() for cell in cells]) == header or not any(cells):
                    continue
                if header:
                    yield reader.line_num, _fields(header, cells, f"{manifest}, line {reader.line_num}")
                elif set(names) >= set(_REQUIRED):
                    if twice := [name for name in (*_REQUIRED, "split") if names.count(name) > 1]:
                        raise UserError(f"{manifest} has two columns named '{twice[0]}'.")
                    header = names
        except csv.Error as error:
            raise UserError(f"{manifest}, line {reader.line_num}: {error}.") from error
        if header:
            return
    raise UserError(f"{manifest} needs a header row that names the columns path, label and domain; split is optional.")


def _fields(header: list[str], cells: list[str], where: str) -> dict[str, str]:
    if any(cells[len(header) :]):
        raise UserError(f"{where} has more fields than the header. Put quotes around a value that holds the delimiter.")
    return dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
