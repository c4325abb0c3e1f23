"""Noticing from the folders' names that the usual reading of them may be wrong, and offering the other."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fedshift.common.errors import UserError
from fedshift.common.names import spelling_key
from fedshift.common.text import counted, shown, some
from fedshift.datasets.folders.class_folders import Folders
from fedshift.datasets.folders.layouts import read_layout
from fedshift.datasets.reading.file_index import FileIndex
from fedshift.datasets.reading.items import split_hinted

# A usual word and a number, a long number, or a DICOM UID. Markers such as p53 are not among them.
_IDENTIFIER = re.compile(
    r"(patient|pat|pt|case|subject|subj|sub|study|series|lesion|slide|id|mrn)(id|no)?[a-z]?\d.*"
    r"|p(0\d+|\d{3,}).*|\d{5,}|\d+(\.\d+){3,}"
)
_DASSL = {"train_images", "test_images"}


@dataclass(frozen=True)
class Ambiguity:
    reason: str
    usual: list[str]  # the levels of the reading that is in doubt
    other: list[str]
    settled: bool = False  # The other reading is the documented one, and the names agree with it.

    def refusal(self, file_index: FileIndex, top: Path) -> UserError:
        lines = [f"The folders can be read in two ways, since {self.reason}. Choose one:"]
        for layout in ("/".join(self.other), "/".join(self.usual)):
            domains = read_layout(FileIndex(file_index.reading), top, layout, top.name)
            classes = sorted({item.label for items in domains.values() for item in items if item.label})
            labels = f"{counted(len(classes), 'class')} ({some(classes, 4)})" if classes else "no labels"
            lines.append(
                f"  --set layout={layout}  gives {counted(len(domains), 'domain')} ({some(domains, 4)}) with {labels}"
            )
        return UserError("\n".join(lines))


def ambiguous_domains(folders: Folders, top: Path, root: Path) -> Ambiguity | None:
    """About reading `root`, which is `top` or lies in it, as <domain>/<class>."""
    file_index = folders.file_index
    classes = folders.class_folders(root)
    wrappers = ["any"] * len(root.relative_to(top).parts)
    outer = _split_level(folders, root)
    inner = ["split"] if any(_has_splits(child.parent, root) for held in classes.values() for child in held) else []
    usual = [*wrappers, *outer, "domain", *([] if outer else inner), "class"]
    held = {domain: {child.name for child in children} for domain, children in classes.items() if children}
    names = set().union(*held.values())

    if _name_splits(names):
        reason = f"the classes would be named like splits: {some(sorted(names))}"
        return Ambiguity(reason, usual, [*wrappers, "domain", "split", "class"])
    if _name_splits(classes):
        reason = f"the domains would be named like splits: {some(sorted(classes))}"
        return Ambiguity(
            reason, usual, [*wrappers, "split", *(["domain"] if _are_nested(file_index, classes) else []), "class"]
        )
    if bare := _bare_splits(folders, root):
        reason = f"{shown(bare)} has images directly in folders that may be splits or classes"
        return Ambiguity(reason, [*wrappers, "domain", "class"], [*wrappers, "domain", "split", "class"])

    identifiers = _are_identifiers(names)
    unshared = _share_few(held)
    if not (identifiers or unshared):
        return None
    reason = "the domains would share few or none of their classes"
    if identifiers:
        reason = f"the classes would be named like patients: {some(sorted(names), 3)}"
    if _are_nested(file_index, classes) and not (outer or inner):
        below = {
            child.name for children in classes.values() for folder in children for child in file_index.folders(folder)
        }
        if 1 < len(below) < len(names):  # Many folders have the same few in them, so those are the classes.
            return Ambiguity(reason, usual, [*wrappers, "domain", "any", "class"])
    above = [*wrappers[1:], "domain"] if wrappers else []
    settled = bool(wrappers) and identifiers and unshared and not inner
    return Ambiguity(reason, usual, [*above, *outer, "class", *inner], settled)


def ambiguous_classes(folders: Folders, top: Path, root: Path) -> Ambiguity | None:
    """About reading `root` as the classes of one domain."""
    names = list(folders.places(root))
    wrappers = ["any"] * len(root.relative_to(top).parts)
    usual = [*wrappers, *_split_level(folders, root), "class"]
    if _are_identifiers(names):
        return Ambiguity(f"the classes would be named like patients: {some(names, 3)}", usual, [*usual[:-1], "any"])
    if _name_splits(names):
        return Ambiguity(f"the classes would be named like splits: {some(names)}", usual, [*wrappers, "split"])
    return None


def _split_level(folders: Folders, folder: Path) -> list[str]:
    return [] if folders.parts(folder)[0][0] == folder else ["split"]


def _has_splits(part: Path, root: Path) -> bool:
    return part.parent != root and split_hinted(part.name) is not None


def _name_splits(names: Collection[str]) -> bool:
    """Whether most of the names hint at a split, and they hint at training and at another."""
    hints = [hint for name in names if (hint := split_hinted(name))]
    return "train" in hints and len(set(hints)) > 1 and 2 * len(hints) > len(names)


def _bare_splits(folders: Folders, root: Path) -> Path | None:
    """A domain with nothing but images in its splits. `train` and `test` alone are those of an unlabelled target."""
    file_index = folders.file_index
    for domain in file_index.folders(root):
        children = file_index.folders(domain)
        names = {child.name.lower() for child in children}
        only_images = all(file_index.entries(child).images and not file_index.folders(child) for child in children)
        if len(children) > 1 and only_images and all(map(split_hinted, names)) and names - {"train", "test"} - _DASSL:
            return domain
    return None


def is_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(spelling_key(name)))


def _are_identifiers(names: Collection[str]) -> bool:
    return 2 * sum(map(is_identifier, names)) > len(names)


def _share_few(held: dict[str, set[str]]) -> bool:
    """Whether fewer than a quarter of the names stand in two domains. A patient may have images of two classes."""
    counts = Counter(key for names in held.values() for key in set(map(spelling_key, names)))
    shared = sum(count > 1 for count in counts.values())
    return len(held) > 1 and (not shared or (len(counts) >= 8 and 4 * shared < len(counts)))


def _are_nested(file_index: FileIndex, classes: dict[str, list[Path]]) -> bool:
    return all(file_index.folders(folder) for children in classes.values() for folder in children)
