"""The one reading of `--data`, which a run, `data check` and a real site share. No image is decoded here."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse
from pathlib import Path

from fedshift.common.config.reading import Reading
from fedshift.common.errors import UserError, suggest
from fedshift.common.names import match_domain
from fedshift.common.protocol.roster import Account
from fedshift.common.text import counted, is_plain, shown, some
from fedshift.datasets.images.frames import frames_of
from fedshift.datasets.patients.search import with_groups
from fedshift.datasets.patients.whole_groups import count_groups
from fedshift.datasets.reading import file_types
from fedshift.datasets.reading.discovery import ONLY_DOMAIN, find_domains, stem
from fedshift.datasets.reading.file_index import FileIndex, PassedOver, Unpacking
from fedshift.datasets.reading.items import Item, Listing
from fedshift.datasets.tables.columns import refuse_named_columns


@dataclass
class Dataset:
    data: Path
    form: str
    domains: dict[str, list[Item]]
    passed_over: PassedOver
    lost_classes: list[Path]  # folders of which nothing can be read
    notes: list[str]
    unpacked: dict[Path, Unpacking]  # by the folder in the cache
    lists: list[Path]  # the manifest or the split lists

    @property
    def labels(self) -> dict[str, set[str]]:
        """Each domain's class names, as it spells them."""
        return {name: {item.label for item in items if item.label} for name, items in self.domains.items()}

    def copy(self) -> "Dataset":
        """One whose images can be passed over without a change to this one."""
        passed_over = PassedOver({reason: list(paths) for reason, paths in self.passed_over.items()})
        return replace(self, domains=dict(self.domains), passed_over=passed_over)

    def describe(self, classes: Sequence[str]) -> str:
        """What was taken for domains, classes and splits, in a line."""
        splits = Counter(item.split for items in self.domains.values() for item in items)
        held_out = [f"{splits[split]:,} for {split}" for split in ("validation", "test") if splits[split]]
        labels = f"{counted(len(classes), 'class')} ({some(classes)})" if classes else "no labels"
        groups = sum(map(count_groups, self.domains.values()))
        grouped = f" in {counted(groups, 'group')}" if groups else ""
        return (
            f"Read {shown(self.data)} as {self.form}: {counted(len(self.domains), 'domain')} ({some(self.domains)}), "
            f"{labels}, {counted(splits.total(), 'image')}{grouped}, "
            + (f"of which {' and '.join(held_out)}." if held_out else "with no split given.")
        )

    def account(self, classes: Sequence[str]) -> Account:
        lost = self.passed_over.count(*file_types.LOSSES)
        return Account(reading=self.describe(classes), passed_over=self.passed_over.describe(), lost=lost)

    def keep(self, domain: str, wanted: Callable[[Item], bool], reason: str) -> list[Item]:
        """Pass over a domain's other images for that reason, and return the rest."""
        items = self.domains[domain]
        unwanted = [item.path for item in filterfalse(wanted, items)]
        self.passed_over[reason] += unwanted
        if unwanted:
            self.domains[domain] = list(filter(wanted, items))
        return self.domains[domain]

    def fingerprint(self) -> str:
        """Changes with any file's name, domain, label, split or group, but with no method or image size."""
        digest = hashlib.sha256()
        for name, items in sorted(self.domains.items()):
            rows = sorted(f"{item.split}/{item.label}/{item.path.rpartition('/')[2]}" for item in items)
            rows += sorted(item.group for item in items if item.group)
            digest.update("\0".join([name, *rows]).encode(errors="surrogateescape"))
        return digest.hexdigest()[:32]

    def require_every_class(self, chosen: Sequence[str] = ()) -> None:
        """Whoever has `chosen` the classes has said which ones count."""
        if self.lost_classes and not chosen:
            folder = self.lost_classes[0]
            raise UserError(
                f"The class '{shown(folder.name)}' would vanish: no file in {shown(folder)} is in a format that is "
                f"read. Convert them to PNG or DICOM, or leave the class out with --set ignore={shown(folder.name)}.\n"
                f"{self.passed_over.describe()}"
            )


def read_dataset(
    data: Path, reading: Reading, wanted: Sequence[str] = (), optional: Sequence[str] = (), name: str = ""
) -> Dataset:
    """The images of the `wanted` domains in that order, or of all domains in alphabetical order.

    The `optional` domains come first, where they exist. Data that names no domain is one, called `name`. Without a
    name it is called as the user asks, or after its folder or file.
    """
    file_index = FileIndex(reading)
    found = find_domains(file_index, data, wanted)
    if ONLY_DOMAIN in found:
        asked = [domain for domain in wanted if not match_domain(domain, optional)]
        own = data.absolute().name if data.is_dir() else stem(data)
        found[name or (asked[0] if len(asked) == 1 and len(found) == 1 else own)] = found.pop(ONLY_DOMAIN)
    if not found:
        raise UserError(f"{shown(data)} has no images where its layout puts them.")
    chosen = _choose(data, found, wanted, optional)
    domains = {domain: _usable(file_index, found[actual]()) for domain, actual in chosen.items()}

    if not file_index.columns:
        refuse_named_columns(file_index.reading, file_index.form)
    unplaced = file_types.NO_PLACE if file_index.form.endswith("folders") else file_types.UNLISTED
    domains = with_groups(file_index, domains, data)

    others = found.keys() - chosen.values()
    in_use = {item.path for items in domains.values() for item in items}.union(*file_index.passed_over.values())
    file_index.account(in_use, unplaced, others)

    if empty := [domain for domain, items in domains.items() if not items and domain not in optional]:
        read = " ".join(file_types.EXTENSIONS)
        lines = [
            f"The domain '{shown(empty[0])}' has no images. These are read: {read}",
            file_index.passed_over.describe(),
        ]
        raise UserError("\n".join(lines).strip())
    domains = {domain: _in_frames(file_index, items) for domain, items in domains.items() if items}
    dataset = Dataset(
        data,
        file_index.form,
        domains,
        file_index.passed_over,
        file_index.lost_classes,
        file_index.notes,
        file_index.unpacked,
        file_index.lists,
    )
    for domain, labels in dataset.labels.items():
        _require_plain_names([domain, *labels])
    return dataset


def list_domains(data: Path, wanted: Sequence[str] = (), split_lists: bool = True) -> dict[str, list[Item]]:
    return read_dataset(data, Reading(split_lists=split_lists), wanted).domains


def _choose(data: Path, found: Listing, wanted: Sequence[str], optional: Sequence[str]) -> dict[str, str]:
    """From the run's name for each domain to the data's own."""
    earlier = {name: actual for name in optional if (actual := match_domain(name, found))}
    chosen = dict(earlier)
    for name in wanted or sorted(found):
        actual = match_domain(name, found)
        if actual is None and not match_domain(name, optional):
            raise UserError(f"{shown(data)} has no domain '{name}'. {suggest(name, found)}")
        if actual is not None and actual not in earlier.values():
            chosen[name] = actual
    return chosen


def _usable(file_index: FileIndex, items: list[Item]) -> list[Item]:
    if bare := [item.path for item in items if item.split == "validation" and item.label is None]:
        file_index.passed_over[file_types.NO_LABEL] += bare
        return [item for item in items if item.split != "validation" or item.label is not None]
    return items


def _in_frames(file_index: FileIndex, items: list[Item]) -> list[Item]:
    """Each frame has the label, the split and the group of its file."""
    if not file_index.may_have_dicom:
        return items
    frames = frames_of([item.path for item in items], file_index.reading.frames)
    return [
        item if path == item.path else item._replace(path=path)
        for item, paths in zip(items, frames, strict=True)
        for path in paths
    ]


def _require_plain_names(names: list[str]) -> None:
    """These names are printed, stored and sent. A file's own name may be anything."""
    for name in names:
        if not all(map(is_plain, name)):
            raise UserError(f"The name '{shown(name)}' is not UTF-8, or holds a control character. Rename it.")
