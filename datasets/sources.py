"""Recognising the form that `--data` has, and listing the domains that a run asks for."""

import tarfile
import zipfile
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


def list_domains(
    data: Path, wanted: Sequence[str] = (), optional: Sequence[str] = (), split_lists: bool = True
) -> dict[str, list[Item]]:
    """The images of the `wanted` domains in that order, or of all domains in alphabetical order.

    The `optional` domains come first, where they exist.
    """
    found = _find(data, wanted, split_lists)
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


def _find(data: Path, wanted: Sequence[str], split_lists: bool) -> Listing:
    if not data.exists():
        raise UserError(f"The data path {data} does not exist.")
    if data.is_dir():
        found = _in_folder(data, wanted, split_lists)
    elif (suffix := data.suffix.lower() or _suffix_by_content(data)) in (".csv", ".tsv", ".txt"):
        found = list_manifest(data)
    elif suffix == ".parquet":
        found = list_parquet([data])
    else:
        found = list_digit_files([data]) or _in_folder(unpacked(data), wanted, split_lists)
    if not found:
        raise UserError(f"{data} has no domain folders. The layout is <domain>/<class>/<image>.")
    return found


def _suffix_by_content(file: Path) -> str:
    """A file that is mounted into a container has lost its name."""
    with file.open("rb") as opened:
        if opened.read(4) == b"PAR1":
            return ".parquet"
    return ".tar" if tarfile.is_tarfile(file) or zipfile.is_zipfile(file) else ".csv"


def _in_folder(top: Path, wanted: Sequence[str], split_lists: bool) -> Listing:
    root = unwrap(top)
    files = list(dict.fromkeys(file for folder in dict.fromkeys([top, root]) for file in _files_near(folder)))
    archives = {_stem(file): file for file in files if file.parent == root and file.name.lower().endswith(SUFFIXES)}
    found = list_folders(root)
    folders: Folders = {spelling_key(name): partial(_unpacked_domain, file) for name, file in archives.items()}
    folders |= {spelling_key(name): partial(Path, root / name) for name in found if (root / name).is_dir()}
    # A folder that holds only lists or files of many images is no domain of its own.
    holders = {file.relative_to(root).parts[0] for file in files if root in file.parents[1:] and _is_side_file(file)}
    found = {name: read for name, read in found.items() if name not in holders or read()}

    described = list_digit_files(files)
    try:
        described |= list_parquet([file for file in files if file.suffix == ".parquet"])
    except UserError:  # Beside folders of images, a table may be about anything.
        if not found:
            raise
    described = {name: read for name, read in described.items() if not match_domain(name, found)}
    described |= list_split_lists(files, folders, (top, root)) if split_lists else {}
    consumed = [name for domain in described for name in (domain, f"{domain}_train", f"{domain}_test")]
    found = {name: read for name, read in found.items() if not match_domain(name, consumed)} | described

    if not found and len(archives) == 1:
        return _in_folder(unpacked(*archives.values()), wanted, split_lists)
    # Beside other domains, an archive may be a backup. It is a domain only if it is asked for.
    packed = [name for name in archives if not found or (match_domain(name, wanted) and not match_domain(name, found))]
    found |= {name: partial(_archived_items, archives[name]) for name in packed}
    if not found and any(file.suffix == ".pkl" for file in files):
        raise UserError(f"{top} holds pickles, which can run code and are never read. Use another copy of the data.")
    return found


def _files_near(folder: Path, depth: int = 3) -> list[Path]:
    """Files that are not images, in the top levels: lists, archives and files of many images."""
    folders, files = entries(folder)
    near = [Path(file) for file in files if not file.lower().endswith(EXTENSIONS)]
    if depth and len(folders) <= 20 and len(files) < _MANY:
        near += [file for child in folders for file in _files_near(Path(child), depth - 1)]
    return near


def _is_side_file(file: Path) -> bool:
    return file.suffix.lower() in (".txt", ".parquet", ".mat", ".h5", ".bz2", ".pkl")


def _stem(archive: Path) -> str:
    return archive.name[: -max(len(suffix) for suffix in SUFFIXES if archive.name.lower().endswith(suffix))]


def _unpacked_domain(archive: Path) -> Path:
    """An archive of one domain may or may not wrap its classes in a folder."""
    folder = unpacked(archive)
    inner = entries(folder)[0]
    return Path(inner[0]) if len(inner) == 1 and match_domain(Path(inner[0]).name, [_stem(archive)]) else folder


def _archived_items(archive: Path) -> list[Item]:
    return domain_items(_unpacked_domain(archive))
