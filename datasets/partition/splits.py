"""Dividing a domain's images: into training and held-out ones, and among clients."""

import math

import numpy as np

MINIMUM_SHARD = 2


def apportion(total: int, shares: np.ndarray) -> np.ndarray:
    """Whole numbers that sum to `total`, in proportion to `shares`, by largest remainder."""
    exact = total * shares / shares.sum()
    counts = np.floor(exact).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts


def _by_class(rows: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    return [rng.permutation(rows[labels[rows] == label]) for label in np.unique(labels[rows])]


def hold_out(
    rows: np.ndarray, labels: np.ndarray, fraction: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Split `rows` into the kept ones and ⌈fraction × N⌉ held-out ones, stratified by class."""
    if not len(rows):
        return rows, rows
    classes = _by_class(rows, labels, rng)
    counts = apportion(math.ceil(round(fraction * len(rows), 9)), np.array([len(members) for members in classes]))
    held = np.concatenate([members[:count] for members, count in zip(classes, counts, strict=True)])
    return np.setdiff1d(rows, held), np.sort(held)


def shard(rows: np.ndarray, labels: np.ndarray, shares: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Quantity shift: cut every class by the same shares, after one image each where the class is large enough.

    Needs MINIMUM_SHARD rows per share; a shard that would fall short takes from the largest.
    """
    shards: list[list[int]] = [[] for _ in shares]
    for members in _by_class(rows, labels, rng):
        first = int(len(members) >= len(shares))
        counts = first + apportion(len(members) - first * len(shares), shares)
        for taken, part in zip(shards, np.split(members, counts.cumsum()[:-1]), strict=True):
            taken.extend(part.tolist())
    return topped_up(shards, rng)


def topped_up(shards: list[list[int]], rng: np.random.Generator) -> list[np.ndarray]:
    for taken in shards:
        for _ in range(MINIMUM_SHARD - len(taken)):
            largest = max(shards, key=len)
            taken.append(largest.pop(rng.integers(len(largest))))
    return [np.sort(taken) for taken in shards]


def deal_classes(rows: np.ndarray, labels: np.ndarray, shares: np.ndarray, rng: np.random.Generator) -> list[list[int]]:
    """Cut every class by shares of its own. `shares` has a line for each part, and a column for each label."""
    parts: list[list[int]] = [[] for _ in shares]
    for members in _by_class(rows, labels, rng):
        order = rng.permutation(len(shares))  # Equal remainders would otherwise favour the first parts.
        counts = apportion(len(members), shares[order, labels[members[0]]])
        for part, taken in zip(order, np.split(members, counts.cumsum()[:-1]), strict=True):
            parts[part].extend(taken.tolist())
    return parts


def deal_groups(
    rows: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    shares: np.ndarray,
    rng: np.random.Generator,
    placed: dict[int, int] | None = None,
    least: int = 1,
) -> list[np.ndarray]:
    """Cut `rows` into parts of whole groups, each near its share of every class.

    Groups come in random order, and each goes to the part that is furthest behind in its classes. `placed` has the
    part of each group that was dealt before, and gains the others. As far as the groups allow, a part gets at `least`
    so many rows. `shares` may have a column for each label.
    """
    placed = {} if placed is None else placed
    names, member = np.unique(groups[rows], return_inverse=True)
    present, kind = np.unique(labels[rows], return_inverse=True)
    content = np.zeros((len(names), kind.max(initial=0) + 1))
    np.add.at(content, (member, kind), 1)
    by_class = shares[:, present] if shares.ndim == 2 else shares[:, None]
    wanted = by_class.clip(min=1e-9) * content.sum(0)
    parts = np.array([placed.get(name, -1) for name in names.tolist()], dtype=np.int64)
    is_free = parts < 0
    filled = np.zeros_like(wanted)
    np.add.at(filled, parts[~is_free], content[~is_free])
    for group in rng.permutation(np.flatnonzero(is_free)):
        parts[group] = (((filled + content[group] / 2) / wanted) @ content[group]).argmin()
        filled[parts[group]] += content[group]
    _top_up(parts, content.sum(1), is_free, len(shares), least)
    placed.update(zip(names.tolist(), parts.tolist(), strict=True))
    return [rows[parts[member] == part] for part in range(len(shares))]


def _top_up(parts: np.ndarray, sizes: np.ndarray, is_free: np.ndarray, count: int, least: int) -> None:
    """Move the smallest groups that the fullest parts can spare to the parts that fall short."""
    totals = np.bincount(parts, sizes, count)
    for part in np.flatnonzero(totals < least):
        while totals[part] < least:
            spare = np.flatnonzero(is_free & (totals[parts] - sizes >= least))
            if not len(spare):
                return
            group = spare[np.lexsort((sizes[spare], -totals[parts[spare]]))[0]]
            totals[parts[group]] -= sizes[group]
            totals[part] += sizes[group]
            parts[group] = part
