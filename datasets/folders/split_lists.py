"""Reading the lists that come with benchmarks: `<domain>_train.txt` and `_test.txt`, with `<path> <number>` lines."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fedshift.common.errors import UserError
from fedshift.common.names import spelling_key
from fedshift.datasets.reading.file_index import FileIndex
from fedshift.datasets.reading.file_types import EXTENSIONS
from fedshift.datasets.reading.items import Item, Listing, Split, in_folder_order
from fedshift.datasets.tables.text_files import read_text

# Not PACS's `_kfold` lists: their test part is the whole domain, and neither paper uses their folds.
_NAME = re.compile(r"(?P<domain>.+)_train(?P<end>(_labels)?\.txt)")
_LINE = re.compile(r"(?P<path>.+?)\s+(?P<number>\d+)")
_LIST_FOLDERS = ("txt", "splits", "image_list")  # Lists in others, such as `splits_mini`, describe subsets.

Locations = dict[str, Callable[[], Path]]  # a domain's spelling key -> the folder of its images


def list_split_lists(file_index: FileIndex, files: list[Path], folders: Locations, roots: tuple[Path, ...]) -> Listing:
    """The domains that have both lists, and images for them to describe."""
    listing: Listing = {}
    for train in files:
        if not (name := _NAME.fullmatch(train.name)):
            continue
        domain = name["domain"]
        place = train.parent
        test = place / f"{domain}_test{name['end']}"
        key = spelling_key(domain)
        placed = place in roots or place.name in _LIST_FOLDERS or spelling_key(place.name) == key
        folder = partial(Path, place) if (place / f"{domain}_train").is_dir() else folders.get(key)
        if placed and folder and test.is_file() and _is_list(file_index, train):
            lists: dict[Split, Path] = {"train": train, "test": test}
            validation = place / f"{domain}_val{name['end']}"
            if validation.is_file() and not file_index.is_ignored(validation.name):
                lists["validation"] = validation
            listing.setdefault(domain, partial(_read, file_index, domain, lists, folder))
    return listing


def _is_list(file_index: FileIndex, file: Path) -> bool:
    try:
        first = _LINE.fullmatch(read_text(FileIndex(file_index.reading), file).partition("\n")[0].strip())
    except UserError:  # It is no text at all.
        return False
    return bool(first and first["path"].lower().endswith(EXTENSIONS))


def _read(file_index: FileIndex, domain: str, lists: dict[Split, Path], locate: Callable[[], Path]) -> list[Item]:
    """A class is named after its folder. Only an image that is in none takes the list's number."""
    folder = locate()
    key = spelling_key(domain)
    items = []
    file_index.used.update(map(str, lists.values()))
    file_index.lists += lists.values()
    for split, file in lists.items():
        word = "val" if split == "validation" else split
        flat = f"{domain}_{word}"
        top = folder / flat if (folder / flat).is_dir() else folder
        rows = []
        lines = enumerate(read_text(file_index, file).splitlines(), 1)
        for number, line in ((number, line.strip()) for number, line in lines if line.strip()):
            if not (fields := _LINE.fullmatch(line)):
                raise UserError(f"{file}, line {number}: expected '<path> <label number>', not {line[:80]!r}.")
            *above, name = fields["path"].replace("\\", "/").removeprefix("./").split("/")
            start = next((n + 1 for n, part in enumerate(above) if part == flat or spelling_key(part) == key), 0)
            rows.append((above[start:], name, fields["number"]))
        by_folder = not {tuple(inner) for inner, _, _ in rows} <= {(), (word,), ("images",)}  # Trains are a class too.
        for inner, name, label in rows:
            items.append(Item("/".join([str(top), *inner, name]), inner[-1] if by_folder and inner else label, split))
    trained = {item.path for item in items if item.split == "train"}
    # Some benchmarks' validation list repeats another.
    repeated = trained.union(item.path for item in items if item.test)
    items = [item for item in items if item.split != "validation" or item.path not in repeated]
    if both := trained & {item.path for item in items if item.test}:
        raise UserError(
            f"{min(both)} is listed for both training and testing, in {lists['train'].parent}. "
            "To read the folders alone, use --set split-lists=false."
        )
    return in_folder_order(items)
