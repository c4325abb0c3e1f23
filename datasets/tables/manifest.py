"""Reading a manifest: a table with each image's path, label and, optionally, domain, split, group and client."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedshift.common.errors import UserError, suggest
from fedshift.common.names import match_domain
from fedshift.common.text import shown
from fedshift.datasets.reading import file_types
from fedshift.datasets.reading.file_index import FileIndex
from fedshift.datasets.reading.items import Item, Listing, in_folder_order
from fedshift.datasets.tables.columns import choose_columns
from fedshift.datasets.tables.paths import Finder
from fedshift.datasets.tables.rows import Row, describe_columns, read_rows, spellings_of_groups
from fedshift.datasets.tables.table_files import read_table


def list_manifest(file_index: FileIndex, manifest: Path) -> Listing:
    """Without a domain column, the one domain has an empty name. Rows that agree on an image count once."""
    table = read_table(file_index, manifest, needed=("path", "label"))
    columns = choose_columns(table.columns, file_index.reading).settled(manifest)
    if "label" not in columns:
        raise UserError(f"{manifest} has no column left for the labels. Name one with --set label-column=NAME.")
    file_index.lists.append(manifest)
    file_index.columns = [column.name for column in table.columns]
    places = [f"{manifest}, line {line}" for line in table.lines]
    rows = read_rows(file_index, columns, places)
    first_rows = dict[str, int]()
    for number, file in _listed_files(file_index, manifest, columns["path"].values, places):
        row, first = rows[number], first_rows.setdefault(file, number)
        if first == number:
            item = Item(file, row.label, row.split or "train", row.group, row.client)
            file_index.rows.setdefault(row.domain, []).append(item)
        elif differing := [role for role in Row._fields if getattr(row, role) != getattr(rows[first], role)]:
            raise UserError(
                f"{places[number]}: {shown(columns['path'].values[number])} is already listed on line "
                f"{table.lines[first]}, with another {differing[0]}. An image can have only one."
            )
    hint = "" if "domain" in columns else "; domain-column would name a domain"
    file_index.form = f"a manifest ({describe_columns(columns)}{hint})"
    return {name: in_folder_order(items).copy for name, items in file_index.rows.items()}


def listed_images(file_index: FileIndex, manifest: Path) -> list[str]:
    """In the manifest's order, whatever else it says of them."""
    table = read_table(file_index, manifest, needed=("path",))
    paths = choose_columns(table.columns, file_index.reading).settled(manifest, ["path"])["path"].values
    places = [f"{manifest}, line {line}" for line in table.lines]
    return list(dict.fromkeys(file for _, file in _listed_files(file_index, manifest, paths, places)))


def unlabelled_items(file_index: FileIndex, manifest: Path) -> dict[str, list[Item]]:
    """Each domain's images with their groups. No label and no split is read."""
    table = read_table(file_index, manifest, needed=("path",))
    columns = choose_columns(table.columns, file_index.reading).settled(manifest, ["path", "domain", "group"])
    file_index.lists.append(manifest)
    file_index.columns = [column.name for column in table.columns]
    places = [f"{manifest}, line {line}" for line in table.lines]
    rows = read_rows(file_index, columns, places)
    if "group" in columns:
        file_index.group_spellings |= spellings_of_groups(columns["group"].values)
    first_rows = dict[str, Row]()
    for number, file in _listed_files(file_index, manifest, columns["path"].values, places):
        if first_rows.setdefault(file, rows[number]) != rows[number]:
            raise UserError(f"{places[number]}: {shown(file)} is already listed, with another group or domain.")
    domains = dict[str, list[Item]]()
    for file, row in first_rows.items():
        domains.setdefault(row.domain, []).append(Item(file, None, group=row.group))
    return domains


def column_by_image(file_index: FileIndex, manifest: Path, name: str) -> dict[str, str]:
    """Each listed file's cell in the column of that name."""
    table = read_table(file_index, manifest, needed=("path",))
    columns = {column.name: column for column in table.columns}
    if (found := match_domain(name, columns)) is None:
        raise UserError(f"{shown(manifest)} has no column '{shown(name)}'. {suggest(name, columns)}")
    paths = choose_columns(table.columns, file_index.reading).settled(manifest, ["path"])["path"].values
    places = [f"{manifest}, line {line}" for line in table.lines]
    return {file: columns[found].values[row] for row, file in _listed_files(file_index, manifest, paths, places)}


def _listed_files(
    file_index: FileIndex, manifest: Path, paths: Sequence[str], places: list[str]
) -> Iterator[tuple[int, str]]:
    """Each file with the number of its row. A folder stands for the images in it."""
    finder = Finder(file_index, manifest.parent)
    listed = set[str]()
    for number, (written, where) in enumerate(zip(paths, places, strict=True)):
        if not written:
            raise UserError(f"{where}: the path is empty. Fill it in, or remove the row.")
        path = finder.locate(written, where)
        files = [path]
        if Path(path).is_dir():
            files = file_index.images_below(path)
            file_index.roots.append(Path(path))
        listed.update(files)
        for file in files:
            if file_index.reading.ignore and any(map(file_index.is_ignored, [*Path(written).parts, Path(file).name])):
                file_index.passed_over[file_types.IGNORED].append(file)
            else:
                yield number, file
    if not listed:
        raise UserError(f"{manifest} lists no images.")
    for folder in sorted({file.rpartition("/")[0] for file in listed}):
        if Path(folder).is_dir() and os.access(folder, os.R_OK):
            images = file_index.entries(folder).images
            file_index.passed_over[file_types.UNLISTED] += [path for path in images if path not in listed]
