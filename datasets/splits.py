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
    for taken in shards:
        for _ in range(MINIMUM_SHARD - len(taken)):
            largest = max(shards, key=len)
            taken.append(largest.pop(rng.integers(len(largest))))
    return [np.sort(taken) for taken in shards]
