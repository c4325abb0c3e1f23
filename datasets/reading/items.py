"""What every reader returns: images with their labels and splits, by domain. No image is opened here."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

Split = Literal["train", "validation", "test"]

_SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SPLIT_NAME = re.compile(rf"(?:seg[ _-]?)?({'|'.join(_SPLIT_WORDS)})(?:[ _-]?(?:set|data|dataset|split|images?))?")


class Item(NamedTuple):
    path: str  # not a Path, which takes several times the memory
    label: str | None
    split: Split = "train"
    group: str | None = None  # such as a patient
    client: str | None = None  # that holds it in a simulation

    @property
    def test(self) -> bool:
        return self.split == "test"


# A domain is listed only when it is asked for: that may mean unpacking gigabytes.
Listing = dict[str, Callable[[], list[Item]]]


def split_named(name: str) -> Split | None:
    """The split that a name stands for, such as 'Training', 'val' or 'test_set'."""
    found = _SPLIT_NAME.fullmatch(name.lower())
    return _SPLIT_WORDS[found[1]] if found else None


def split_hinted(name: str) -> Split | None:
    """Likewise for a name that merely has such a word in it, such as 'chest_train_2020'."""
    hinted = {split_named(word) for word in re.findall(r"[a-z]+", name.lower())} - {None}
    return hinted.pop() if len(hinted) == 1 else None


def in_folder_order(items: list[Item]) -> list[Item]:
    """The order in which the same images would be read from folders, so that splits and shards are the same."""
    return sorted(items, key=lambda item: (item.split, item.label or "", item.path))
