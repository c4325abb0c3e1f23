"""Recognising the ids of patients: among a column's values, and in a path."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from fedshift.common.names import number_key

_LEAST_IDS = 8
_MOST_IMAGES_EACH = 50  # on average
_LEAST_KAPPA = 0.6
# Letters before digits, a padded or a long number, or a DICOM UID. Ages, years, sizes and dates are none of these.
_CODE = re.compile(r"[^\W\d_]+[ _-]?\d[\w-]*|0\d+|(?!(19|20)\d{6}$)\d{5,}|\d+(\.\d+){3,}")
_IN_A_NAME = re.compile(
    r"(?<![a-z])(?:patient|pat|pt|subject|subj|sub|participant|case|mrn)[ _-]?(?:id|no)?[ _-]?\d+",
    re.IGNORECASE,
)


def holds_repeating_ids(values: Sequence[str], labels: Sequence[str] | None) -> bool:
    """Whether many values each stand in a few rows, and either look like codes or give the label away."""
    counts = Counter(filter(None, values))
    if len(counts) < _LEAST_IDS or not len(counts) < counts.total() <= _MOST_IMAGES_EACH * len(counts):
        return False
    if all(map(_CODE.fullmatch, counts)):
        return True
    has_many_repeats = sum(count > 1 for count in counts.values()) >= _LEAST_IDS
    return has_many_repeats and labels is not None and _kappa(values, labels) >= _LEAST_KAPPA


def _kappa(values: Sequence[str], labels: Sequence[str]) -> float:
    """How far two rows with one value agree on their label: 0 by chance, and 1 always."""
    rows = [(value, label) for value, label in zip(values, labels, strict=True) if value]
    observed = _equal_pairs(rows) / _equal_pairs(value for value, _ in rows)
    by_chance = _equal_pairs(label for _, label in rows) / (len(rows) * (len(rows) - 1))
    return (observed - by_chance) / (1 - by_chance) if by_chance < 1 else 0


def _equal_pairs(values: Iterable[Hashable]) -> int:
    return sum(count * (count - 1) for count in Counter(values).values())


def patient_in(path: str) -> str | None:
    """The first part of a path that is written like `patient00012`, `sub-01` or `Case 7`."""
    found = _IN_A_NAME.search(path)
    return number_key(found[0]) if found else None


def one_spelling_each(ids: Iterable[str]) -> dict[str, str]:
    """From each id to the first of those that differ from it only in leading zeros, which spreadsheets drop."""
    first: dict[str, str] = {}
    return {each: first.setdefault(re.sub(r"(?<!\d)0+(?=\d)", "", each), each) for each in sorted(set(ids))}
