"""What the rows of any table say of their images: each one's domain, label, split, group and client."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from fedshift.common.errors import UserError
from fedshift.common.names import number_key
from fedshift.common.text import shown
from fedshift.datasets.reading.file_index import FileIndex
from fedshift.datasets.reading.items import Split, split_named
from fedshift.datasets.tables.columns import SETTING_OF, Column

_NO_VALUE = ("na", "n/a", "#n/a", "nan", "null", "?", "-")  # what other programs write into an empty cell
_BETWEEN_LABELS = re.compile(r"\s*[|;,+]\s*")


class Row(NamedTuple):
    domain: str  # empty without that column
    label: str | None
    split: Split | None  # None without that column
    group: str | None
    client: str | None


def read_rows(file_index: FileIndex, columns: Mapping[str, Column], places: Sequence[str]) -> list[Row]:
    """`places` say where each row stands, for the errors."""
    cells = {role: columns[role].values if role in columns else [""] * len(places) for role in Row._fields}
    for role in ("label", "domain", "client"):
        if hidden := [value for value in dict.fromkeys(cells[role]) if any(char < " " for char in value)]:
            where = places[cells[role].index(hidden[0])]
            raise UserError(f"{where}: the {role} {hidden[0]!r} holds a control character. Remove it.")
    if "domain" in columns and "" in cells["domain"]:
        raise UserError(f"{places[cells['domain'].index('')]}: the domain is empty. Fill it in, or remove the row.")
    domains, clients = _first_spellings(cells["domain"]), _first_spellings(cells["client"])
    labels = _labels(file_index, cells["label"], places)
    splits = _splits(cells["split"], places) if "split" in columns else {"": None}
    if "missing-splits" not in file_index.reading.allow:
        _refuse_missing_splits(cells["split"], cells["domain"], places)
    return [
        Row(domains[domain], labels[label] or None, splits[split], group, clients[client] or None)
        for domain, label, split, group, client in zip(
            cells["domain"], cells["label"], cells["split"], groups_in(cells["group"]), cells["client"], strict=True
        )
    ]


def describe_columns(columns: Mapping[str, Column]) -> str:
    return ", ".join(f"{role} in '{shown(columns[role].name)}'" for role in SETTING_OF if role in columns)


def groups_in(cells: Sequence[str]) -> list[str | None]:
    groups = {cell: None if cell.lower() in ("", *_NO_VALUE) else number_key(cell) for cell in set(cells)}
    return [groups[cell] for cell in cells]


def spellings_of_groups(cells: Sequence[str]) -> dict[str, str]:
    """From each of `groups_in` to the first cell that names it."""
    return {number_key(cell): cell for cell in reversed(cells)}


def _first_spellings(cells: Sequence[str]) -> dict[str, str]:
    first: dict[str, str] = {}
    return {
        cell: first.setdefault(number_key(cell), unicodedata.normalize("NFC", cell)) for cell in dict.fromkeys(cells)
    }


def _splits(cells: Sequence[str], places: Sequence[str]) -> dict[str, Split | None]:
    splits = {cell: split_named(cell or "train") for cell in cells}
    if unknown := [cell for cell, split in splits.items() if split is None]:
        raise UserError(
            f"{places[cells.index(unknown[0])]}: the split is '{shown(unknown[0])}'. It must be train, validation, "
            "test or empty. If that column means something else, use --set split-column=none."
        )
    return splits


def _refuse_missing_splits(splits: Sequence[str], domains: Sequence[str], places: Sequence[str]) -> None:
    """An empty cell means training, unless others of its domain say so in words. It may then lie in a merged cell."""
    written = set(zip(domains, splits, strict=True))
    for domain, split in sorted(written):
        if (domain, "") in written and split_named(split) == "train":
            row = list(zip(domains, splits, strict=True)).index((domain, ""))
            raise UserError(
                f"{places[row]}: the split is empty, as below a merged cell, while other rows say '{shown(split)}'. "
                "Fill it in. To train on all such rows, use --set allow=missing-splits."
            )


def _labels(file_index: FileIndex, written: Sequence[str], places: Sequence[str]) -> dict[str, str]:
    """From each way in which a label is written to the commonest. Single letters keep their case: 'a' is not 'A'."""
    reading = file_index.reading
    composed = {label: unicodedata.normalize("NFC", label) for label in dict.fromkeys(written)}
    if not (reading.classes or "odd-labels" in reading.allow):
        for label in composed:
            if oddity := _oddity(label, composed):
                raise UserError(
                    f"{places[written.index(label)]}: the label '{shown(label)}' {oddity} "
                    "If it is a class as it stands, use --set allow=odd-labels."
                )
    counts = Counter(composed[label] for label in written)
    spellings = defaultdict(list)
    for label in sorted(counts, key=lambda label: (-counts[label], len(label), label)):
        apart = (len(label) == 1 and label.isalpha()) or label in reading.classes
        spellings[f"exactly {label}" if apart else number_key(label)].append(label)
    chosen = {label: same[0] for same in spellings.values() for label in same}
    file_index.notes += [
        f"The label '{shown(a)}' is read as '{shown(b)}'." for a, b in sorted(chosen.items()) if a != b
    ]
    return {label: chosen[form] for label, form in composed.items()}


def _oddity(label: str, labels: Collection[str]) -> str | None:
    """Why it is probably no class."""
    if label.lower() in _NO_VALUE:
        return "seems to stand for no label. Remove those rows, or list the true classes in `classes`."
    if (bare := label.rstrip(".,;:")) != label and bare and bare in labels:
        return f"would be another class than '{shown(bare)}'. Write both alike."
    parts = {part.strip("[]'\" ") for part in _BETWEEN_LABELS.split(label)} - {""}
    if len(parts) > 1 and ("|" in label or label.startswith("[") or all(part in labels for part in parts)):
        return "gives one image several labels, but a model gives each one class. Make a column that has only one."
    return None
