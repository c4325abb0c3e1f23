"""Reading the lists that come with benchmarks: `<domain>[_train|_test].txt`, with `<path> <number>` on each line."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fedshift.common.errors import UserError
from fedshift.common.names import spelling_key
from fedshift.datasets.items import Item, Listing, entries, in_folder_order, is_image

_NAME = re.compile(r"(?P<domain>.+?)(?:_(?P<split>train|test|crossval)(?P<kind>_kfold|_labels)?)?\.txt", re.IGNORECASE)
_LINE = re.compile(r"(?P<path>.+?)\s+(?P<number>\d+)")

Folders = dict[str, Callable[[], Path]]  # a domain's spelling key -> the folder of its images


def list_split_lists(files: list[Path], folders: Folders) -> Listing:
    """The domains that these files give a split or labels to. Any other list says nothing that folders do not."""
    found: dict[str, dict[str, Path]] = {}
    for file in files:
        # PACS's `test_kfold` is the whole domain, training images included, and neither paper uses its folds.
        if (name := _NAME.fullmatch(file.name)) and name["split"] and name["kind"] != "_kfold" and _is_list(file):
            found.setdefault(name["domain"], {}).setdefault(name["split"].lower(), file)
    return {domain: partial(_read, domain, lists, folders) for domain, lists in found.items()}


def _is_list(file: Path) -> bool:
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        first = _LINE.fullmatch(text.readline(4096).strip())
    return bool(first and is_image(first["path"]))


def _read(domain: str, lists: dict[str, Path], folders: Folders) -> list[Item]:
    if "train" not in lists:
        raise UserError(f"{min(lists.values())} has no list of training images beside it. Add that, or remove this.")
    folder = folders.get(spelling_key(domain), lambda: lists["train"].parent)()
    items: list[Item] = []
    for split, file in lists.items():
        lines = enumerate(file.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines(), 1)
        flat = next((Path(f) for f in entries(folder)[0] if Path(f).name == f"{domain}_{split}"), folder)
        for number, line in ((number, line.strip()) for number, line in lines if line.strip()):
            if not (fields := _LINE.fullmatch(line)):
                raise UserError(f"{file}, line {number}: expected '<path> <label number>', not {line[:80]!r}.")
            *above, name = fields["path"].replace("\\", "/").removeprefix("./").split("/")
            if len(above) >= 2:  # <domain>/<class>/<file>
                items.append(Item(f"{folder}/{above[-1]}/{name}", above[-1], split != "train"))
            else:
                items.append(Item("/".join([str(flat), *above, name]), fields["number"], split != "train"))
    if both := {item.path for item in items if item.test} & {item.path for item in items if not item.test}:
        raise UserError(f"{min(both)} is listed for both training and testing, in {lists['train'].parent}.")
    return in_folder_order(items)
