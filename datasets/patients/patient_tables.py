"""Tables that lie in a folder of images, and say whose images they are."""

from pathlib import Path

from fedshift.common.errors import UserError
from fedshift.common.text import shown
from fedshift.datasets.patients.whole_groups import Domains
from fedshift.datasets.reading.file_index import FileIndex
from fedshift.datasets.tables.columns import choose_columns
from fedshift.datasets.tables.paths import Finder
from fedshift.datasets.tables.rows import groups_in, spellings_of_groups
from fedshift.datasets.tables.table_files import read_table

_ENDINGS = (".csv", ".tsv", ".xlsx", ".xlsm")


def groups_in_tables(file_index: FileIndex, domains: Domains) -> dict[str, str]:
    """The group of each of these images that a table in the top folders lists."""
    groups: dict[str, str] = {}
    tables = [
        file for root in file_index.roots for file in file_index.files_near(root) if file.suffix.lower() in _ENDINGS
    ]
    images = {item.path for items in domains.values() for item in items} if tables else set()
    for table in tables:
        if not (rows := _groups_in(file_index, table, images)):
            continue
        file_index.lists.append(table)
        file_index.used.add(str(table))
        for image, group in rows:
            if groups.setdefault(image, group) != group:
                raise UserError(
                    f"{shown(table)} puts {shown(image)} in the group '{shown(group)}', but it is in "
                    f"'{shown(groups[image])}' already. Mend that, or pass a table over with --set ignore=NAME."
                )
    return groups


def _groups_in(file_index: FileIndex, file: Path, images: set[str]) -> list[tuple[str, str]]:
    try:
        table = read_table(FileIndex(file_index.reading), file, needed=("path",))
    except UserError:  # Beside folders of images, a table may be about anything.
        return []
    choice = choose_columns(table.columns, file_index.reading)
    if not {"path", "group"} <= {*choice.columns, *choice.doubts}:
        return []
    finder = Finder(file_index, file.parent)
    paths = choice.settled(file, ["path"])["path"].values
    listed = [images.intersection(finder.images_at(path)) if path else set() for path in paths]
    if not any(listed):
        return []
    cells = choice.settled(file, ["group"])["group"].values
    file_index.group_spellings |= spellings_of_groups(cells)
    groups = groups_in(cells)
    return [(image, group) for found, group in zip(listed, groups, strict=True) for image in found if group]
