"""Recognising the form that `--data` has, and listing the domains that a run asks for."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fedshift.common.errors import UserError, suggest
from fedshift.common.names import match_domain, spelling_key
from fedshift.datasets.archives import SUFFIXES, unpacked
from fedshift.datasets.digit_files import list_digit_files
from fedshift.datasets.folders import domain_items, list_folders, unwrap
from fedshift.datasets.items import EXTENSIONS, Item, Listing, entries
from fedshift.datasets.manifest import list_manifest
from fedshift.datasets.parquet import list_parquet
from fedshift.datasets.split_lists import Folders, list_split_lists

_MANY = 2000  # A folder with more entries than this holds images, and is not searched for other files.


def list_domains(data: Path, wanted: Sequence[str] = (), optional: Sequence[str] = ()) -> dict[str, list[Item]]:
    """The images of the `wanted` domains in that order, or of all domains in alphabetical order.

    The `optional` domains come first, where they exist.
    """
    found = find_domains(data)
    names = {name: match_domain(name, found) for name in optional}
    for name in wanted or sorted(found):
        if (actual := match_domain(name, found)) is None and not match_domain(name, optional):
            raise UserError(f"{data} has no domain '{name}'. {suggest(name, found)}")
        if actual not in [names[earlier] for earlier in optional]:
            names[name] = actual
    domains = {name: found[actual]() for name, actual in names.items() if actual}
    if empty := [name for name, items in domains.items() if not items and name not in optional]:
        raise UserError(f"The domain '{empty[0]}' has no images. These are read: {' '.join(EXTENSIONS)}")
    return {name: items for name, items in domains.items() if items}


def find_domains(data: Path) -> Listing:
    if not data.exists():
        raise UserError(f"The data path {data} does not exist.")
    if data.is_dir():
        found = _in_folder(data)
    elif data.suffix.lower() in (".csv", ".tsv", ".txt"):
        found = list_manifest(data)
    elif data.suffix.lower() == ".parquet":
        found = list_parquet(data.parent, [data])
    else:
        found = list_digit_files([data]) or _in_folder(unpacked(data))
    if not found:
        raise UserError(f"{data} has no domain folders. The layout is <domain>/<class>/<image>.")
    return found


def _in_folder(top: Path) -> Listing:
    files = _files_near(top)
    packed = list_digit_files(files) | list_parquet(top, [file for file in files if file.suffix == ".parquet"])
    root = unwrap(top)
    archives = {_stem(file): file for file in files if file.parent == root and file.name.lower().endswith(SUFFIXES)}
    found = list_folders(root)
    folders: Folders = {spelling_key(name): partial(_unpacked_domain, file) for name, file in archives.items()}
    folders |= {spelling_key(name): partial(Path, root / name) for name in found}
    described = packed | list_split_lists([file for file in files if file.suffix.lower() == ".txt"], folders)

    # A folder that only holds such files, or lists, is no domain of its own.
    holders = {file.relative_to(root).parts[0] for file in files if root in file.parents[1:] and _is_side_file(file)}
    found = {name: read for name, read in found.items() if name not in holders or _has_images(root / name)}
    if not (found or described):
        if len(archives) == 1:
            return _in_folder(unpacked(*archives.values()))
        found = {name: partial(_archived_items, file) for name, file in archives.items()}
    if not (found or described) and any(file.suffix == ".pkl" for file in files):
        raise UserError(f"{top} holds pickles, which can run code and are never read. Use another copy of the data.")
    return {name: read for name, read in found.items() if not match_domain(name, described)} | described


def _files_near(folder: Path, depth: int = 3) -> list[Path]:
    """Files that are not images, in the top levels: lists, archives and files of many images."""
    folders, files = entries(folder)
    near = [Path(file) for file in files if not file.lower().endswith(EXTENSIONS)]
    if depth and len(folders) <= 20 and len(files) < _MANY:
        near += [file for child in folders for file in _files_near(Path(child), depth - 1)]
    return near


def _is_side_file(file: Path) -> bool:
    return file.suffix.lower() in (".txt", ".parquet", ".mat", ".h5", ".bz2", ".pkl")


def _has_images(folder: Path) -> bool:
    return bool(domain_items(folder))


def _stem(archive: Path) -> str:
    return archive.name[: -max(len(suffix) for suffix in SUFFIXES if archive.name.lower().endswith(suffix))]


def _unpacked_domain(archive: Path) -> Path:
    """An archive of one domain may or may not wrap its classes in a folder."""
    folder = unpacked(archive)
    inner = entries(folder)[0]
    return Path(inner[0]) if len(inner) == 1 and match_domain(Path(inner[0]).name, [_stem(archive)]) else folder


def _archived_items(archive: Path) -> list[Item]:
    return domain_items(_unpacked_domain(archive))
