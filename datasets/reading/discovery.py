"""Recognising the form that `--data` has, and finding the domains in it."""

import tarfile
import zipfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fedshift.common.errors import UserError
from fedshift.common.names import match_domain, spelling_key
from fedshift.datasets.catalogue.digit_files import list_digit_files
from fedshift.datasets.folders.ambiguity import ambiguous_classes, ambiguous_domains
from fedshift.datasets.folders.class_folders import Folders
from fedshift.datasets.folders.layouts import read_layout
from fedshift.datasets.folders.split_lists import Locations, list_split_lists
from fedshift.datasets.reading.file_index import FileIndex
from fedshift.datasets.reading.file_types import ARCHIVES, TABLES, is_parquet
from fedshift.datasets.reading.items import Item, Listing
from fedshift.datasets.tables.manifest import list_manifest
from fedshift.datasets.tables.parquet import list_parquet
from fedshift.datasets.tables.parquet_columns import image_columns

ONLY_DOMAIN = ""  # The key of the one domain of data that names none.


def find_domains(file_index: FileIndex, data: Path, wanted: Sequence[str]) -> Listing:
    if not data.exists():
        raise UserError(f"The data path {data} does not exist.")
    if data.is_dir():
        file_index.roots.append(data)
        return _in_folder(file_index, data, wanted)
    suffix = data.suffix.lower() or _suffix_by_content(data)
    if file_index.reading.layout and suffix in (*TABLES, ".parquet"):
        raise UserError(f"`layout` names levels of folders, but {data} is a table. Leave that setting out.")
    if suffix in TABLES or (suffix == ".parquet" and not image_columns(data)):
        return list_manifest(file_index, data)
    file_index.form = "a file of many images"
    if suffix == ".parquet":
        return list_parquet(file_index, [data])
    return list_digit_files(file_index, [data]) or _in_folder(file_index, file_index.unpack(data), wanted)


def stem(file: Path) -> str:
    """Without an ending such as .tar.gz."""
    endings = [ending for ending in ARCHIVES if file.name.lower().endswith(ending)]
    return file.name[: -len(max(endings, key=len))] if endings else file.stem


def _suffix_by_content(file: Path) -> str:
    """A file that is mounted into a container has lost its name."""
    if is_parquet(file):
        return ".parquet"
    if zipfile.is_zipfile(file):
        return ".xlsx" if zipfile.Path(file, "xl/workbook.xml").exists() else ".zip"
    return ".tar" if tarfile.is_tarfile(file) else ".csv"


def _in_folder(file_index: FileIndex, top: Path, wanted: Sequence[str]) -> Listing:
    if file_index.reading.layout:
        return _by_layout(file_index, top, file_index.reading.layout)
    folders = Folders(file_index)
    root = folders.unwrap(top)
    files = list(dict.fromkeys(file for folder in (top, root) for file in file_index.files_near(folder)))
    archives = {stem(file): file for file in files if file.parent == root and file.name.lower().endswith(ARCHIVES)}
    found = folders.listing(root)
    locations: Locations = {
        spelling_key(name): partial(_unpacked_domain, file_index, file) for name, file in archives.items()
    }
    locations |= {spelling_key(name): partial(Path, root / name) for name in found if (root / name).is_dir()}
    # A folder that holds only lists or files of many images is no domain of its own.
    holders = {file.relative_to(root).parts[0] for file in files if root in file.parents[1:] and _is_side_file(file)}
    found = {name: read for name, read in found.items() if name not in holders or file_index.images_below(root / name)}

    described = {
        name: read for name, read in _containers(file_index, files, found).items() if not match_domain(name, found)
    }
    if file_index.reading.split_lists:
        described |= list_split_lists(file_index, files, locations, (top, root))
    consumed = [name for domain in described for name in (domain, f"{domain}_train", f"{domain}_test")]
    found = {name: read for name, read in found.items() if not match_domain(name, consumed)} | described

    if not found and len(archives) == 1:
        return _in_folder(file_index, file_index.unpack(*archives.values()), wanted)
    # Beside other domains, an archive may be a backup. It is a domain only if it is asked for.
    packed = [name for name in archives if not found or (match_domain(name, wanted) and not match_domain(name, found))]
    if described or packed:
        file_index.form = "its published lists, archives and files of many images"
        return found | {name: partial(_archived_items, file_index, archives[name]) for name in packed}
    if not found and any(file.suffix == ".pkl" for file in files):
        raise UserError(f"{top} holds pickles, which can run code and are never read. Use another copy of the data.")
    return _plain_folders(folders, top, root, found, wanted)


def _plain_folders(folders: Folders, top: Path, root: Path, found: Listing, wanted: Sequence[str]) -> Listing:
    """`found` takes the folders in `root` for domains. They may be classes, or there may be none."""
    file_index = folders.file_index
    named_by_the_user = bool(wanted) and all(match_domain(name, found) for name in wanted)
    inner = (
        child
        for places in folders.places(root).values()
        for folder, _ in places
        for child in file_index.folders(folder)
    )
    only_images = not any(map(file_index.images_below, inner))
    is_one_domain = not found or (len(found) > 1 and only_images and not named_by_the_user)
    if not named_by_the_user:
        ambiguity = ambiguous_classes(folders, top, root) if is_one_domain else ambiguous_domains(folders, top, root)
        if ambiguity and ambiguity.settled:
            return _by_layout(file_index, top, "/".join(ambiguity.other))
        if ambiguity:
            raise ambiguity.refusal(file_index, top)
    if is_one_domain:
        file_index.form = "class folders" if found else "a folder of images"
        return {ONLY_DOMAIN: partial(folders.domain_items, root)}
    file_index.form = "domain and class folders"
    return found


def _by_layout(file_index: FileIndex, top: Path, layout: str) -> Listing:
    file_index.form = "".join(f"<{level}>/" for level in layout.split("/")) + "<image> folders"
    return {name: items.copy for name, items in read_layout(file_index, top, layout, ONLY_DOMAIN).items()}


def _containers(file_index: FileIndex, files: list[Path], beside: Listing) -> Listing:
    described = list_digit_files(file_index, files)
    try:
        return described | list_parquet(file_index, [file for file in files if file.suffix == ".parquet"])
    except UserError:  # Beside folders of images, a table may be about anything.
        if not beside:
            raise
        return described


def _is_side_file(file: Path) -> bool:
    return file.suffix.lower() in (".txt", ".parquet", ".mat", ".h5", ".bz2", ".pkl")


def _unpacked_domain(file_index: FileIndex, archive: Path) -> Path:
    """An archive of one domain may or may not wrap its classes in a folder."""
    folder = file_index.unpack(archive)
    inner = file_index.folders(folder)
    return inner[0] if len(inner) == 1 and match_domain(inner[0].name, [stem(archive)]) else folder


def _archived_items(file_index: FileIndex, archive: Path) -> list[Item]:
    return Folders(file_index).domain_items(_unpacked_domain(file_index, archive))
