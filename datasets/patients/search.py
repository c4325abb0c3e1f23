"""Finding whose image each one is, wherever that is written: in a table, a DICOM header or a path."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import count
from pathlib import Path

from fedshift.common.config.reading import GROUPING_RULES
from fedshift.common.errors import UserError
from fedshift.common.text import shown, some
from fedshift.datasets.images.dicom_tags import PATIENT, tag_values
from fedshift.datasets.patients.identifiers import one_spelling_each, patient_in
from fedshift.datasets.patients.patient_tables import groups_in_tables
from fedshift.datasets.patients.whole_groups import Domains
from fedshift.datasets.reading.file_index import FileIndex
from fedshift.datasets.reading.items import Item, split_named

_SAMPLE = 200  # So many of a domain's paths show whether they name patients.

Groups = list[str | None]  # of each image of a domain


def with_groups(file_index: FileIndex, domains: Domains, data: Path) -> Domains:
    """A domain keeps the groups that its table or its layout gave it. Any other takes the first that are found."""
    asked = file_index.reading.group_by
    if asked in ("none", "unknown"):
        return domains
    sources = dict(_sources(file_index, domains, data))
    found, used = {}, set()
    for name, items in domains.items():
        groups: Groups = [item.group for item in items]
        for source, read in sources.items():
            if not any(groups) and any(read_groups := read(items)):
                groups = read_groups
                used.add(source)
        found[name] = groups
    if not any(map(any, found.values())):
        _remark_on_none(file_index, domains)
        return domains
    if used:
        file_index.form += f", with groups from {' and '.join(sorted(used))}"
    spelling = one_spelling_each(group for groups in found.values() for group in groups if group)
    return {
        name: [item._replace(group=group and spelling[group]) for item, group in zip(items, found[name], strict=True)]
        for name, items in domains.items()
    }


def _sources(
    file_index: FileIndex, domains: Domains, data: Path
) -> Iterator[tuple[str, Callable[[list[Item]], Groups]]]:
    asked = file_index.reading.group_by
    if file_index.has_extracted_images:
        return
    if asked == "folder":
        yield "folders", partial(_folders_below_classes, file_index) if file_index.class_folders else _holding_folders
        return
    if not file_index.columns:
        listed = cache(lambda: groups_in_tables(file_index, domains))
        yield "a table among them", lambda items: [listed().get(item.path) for item in items] if listed() else []
    if asked == "auto":
        if file_index.may_have_dicom:
            yield "DICOM headers", _patients_in_headers
        roots = [data if data.is_dir() else data.parent, *file_index.unpacked]
        yield "paths", partial(_patients_in_paths, list(map(str, roots)))
    else:
        yield "DICOM headers", lambda items: tag_values([item.path for item in items], asked)


def _patients_in_headers(items: list[Item]) -> Groups:
    """An export may give every file one made-up id."""
    patients = tag_values([item.path for item in items], PATIENT)
    return patients if len(set(patients) - {None}) > 1 else [None] * len(items)


def _patients_in_paths(roots: list[str], items: list[Item]) -> Groups:
    """Only if most paths name one, and they name more patients than there are classes."""
    root = max((root for root in roots if items and items[0].path.startswith(root)), key=len, default="")
    sample = items[:: len(items) // _SAMPLE + 1]
    if 2 * sum(bool(patient_in(item.path.removeprefix(root))) for item in sample) <= len(sample):
        return [None] * len(items)
    patients = [patient_in(item.path.removeprefix(root)) for item in items]
    return patients if len(set(patients)) > len({item.label for item in items}) else [None] * len(items)


def _folders_below_classes(file_index: FileIndex, items: list[Item]) -> Groups:
    def below_its_class(path: str) -> str | None:
        folder, below = path.rpartition("/")[0], None
        while folder and folder not in file_index.class_folders:
            folder, _, below = folder.rpartition("/")
        return below if folder else None

    return [below_its_class(item.path) for item in items]


def _holding_folders(items: list[Item]) -> Groups:
    """The folder that holds each image. Folders of one name, such as `study1`, are told apart by those above them."""
    labels = {item.label for item in items}
    folders = [item.path.split("/")[:-1] for item in items]
    telling = [tuple(part for part in parts if part not in labels and not split_named(part)) for parts in folders]
    distinct = set(telling)
    depth = next(depth for depth in count(1) if len({parts[-depth:] for parts in distinct}) == len(distinct))
    return [
        None if parts[-1] == item.label else "/".join(kept[-depth:])
        for item, parts, kept in zip(items, folders, telling, strict=True)
    ]


def _remark_on_none(file_index: FileIndex, domains: Domains) -> None:
    asked = file_index.reading.group_by
    labelled = (item for items in domains.values() for item in items if item.label)
    if asked not in GROUPING_RULES:
        columns = f" The columns are: {some(file_index.columns, 20)}." if file_index.columns else ""
        raise UserError(
            f"The data has no column '{shown(asked)}' with values for group-by, and no such DICOM tag.{columns}"
        )
    if asked == "folder" and any(labelled):
        raise UserError("group-by=folder needs a folder for each patient below the class, but there is none.")
    if any(file_index.entries(folder).folders for folder in file_index.class_folders):
        is_nested = [item.path.rpartition("/")[0] not in file_index.class_folders for item in labelled]
        if 2 * sum(is_nested) > len(is_nested):
            file_index.notes.append(
                "If the folders below the classes are patients, keep each whole with group-by=folder."
            )
