"""Copies and near copies of an image, which stay on one side of every split as a group does."""

from dataclasses import replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fedshift.common.config.reading import Reading
from fedshift.common.training.seeds import derive
from fedshift.datasets.images.pixel_cache import cached_pixels
from fedshift.datasets.partition.domain import Domain, least_in_each
from fedshift.datasets.reading.items import Item

Pairs = np.ndarray  # (2, pairs) of rows

_SIDE = 32  # The same for every run, so that the split does not depend on the backbone.
_THUMBNAILS = Reading(fit="stretch", pixel_rule=3)
_LEAST_CORRELATION = 0.98
_MOST_ALIKE = 50  # More images than this, or than a tenth of the domain, share a look. They are no copies.
_KEYS, _BITS = 16, 32
_NEIGHBOURS = 2
_MOST_DIFFERING_BITS = 0.12 * _KEYS * _BITS  # At the least correlation, 6.4% are expected.
_CHUNK = 4096


def with_copies_joined(name: str, domain: Domain, items: list[Item], near_ones_too: bool) -> Domain:
    rows = np.arange(len(items))
    groups, digests = domain.group_of(rows), domain.pixels.digests
    links = [_to_the_first_equal(groups), _to_the_first_equal(digests)]
    if near_ones_too:
        thumbnails, unreadable = cached_pixels([item.path for item in items], _SIDE, _THUMBNAILS)
        readable = np.flatnonzero([item.path not in unreadable for item in items])
        links.append(readable[near_copies(thumbnails.images, thumbnails.digests)])
    member = _components(np.hstack(links), len(rows))
    if len(np.unique(member)) == len(rows if domain.groups is None else np.unique(groups)):
        return domain
    # A digest depends on the image size, so a row without a group is numbered by its place.
    numbers = np.array([groups[row] if item.group else derive(name, row) for row, item in enumerate(items)], np.uint64)
    return replace(domain, joined=least_in_each(member, numbers))


def near_copies(images: np.ndarray, digests: np.ndarray) -> Pairs:
    """By locality-sensitive hashing, in about linear time. All sums are whole numbers, so machines agree on them."""
    by_content = np.unique(digests, return_index=True)[1]  # The result must not depend on the files' order.
    planes = np.random.default_rng(0).choice([-1.0, 1.0], (_SIDE**2, _KEYS * _BITS))
    hashes = np.concatenate([np.packbits(_signatures(images[rows]) @ planes > 0, 1) for rows in _chunks(by_content)])
    candidates = by_content[np.unique(np.hstack([_alike_by(key, hashes) for key in hashes.view(">u4").T]), axis=1)]
    is_close = [_correlations(images, *pairs.T) >= _LEAST_CORRELATION for pairs in _chunks(candidates.T)]
    pairs = candidates[:, np.concatenate(is_close)]
    member = _components(pairs, len(images))
    most = min(_MOST_ALIKE, max(5, len(images) // 10))
    return pairs[:, np.bincount(member)[member[pairs[0]]] <= most]


def _alike_by(key: np.ndarray, hashes: np.ndarray) -> Pairs:
    """Neighbours in the order of one part of the hash, if the whole hashes differ little."""
    order = key.argsort(kind="stable")
    pairs = np.hstack([np.stack([order[:-step], order[step:]]) for step in range(1, _NEIGHBOURS + 1)])
    differing = np.unpackbits(hashes[pairs[0]] ^ hashes[pairs[1]], axis=1).sum(1, dtype=np.uint16)
    return np.sort(pairs[:, differing <= _MOST_DIFFERING_BITS], axis=0)


def _signatures(images: np.ndarray) -> np.ndarray:
    """Grey. Rows and columns are centred, since scans share their frame and their fall in depth."""
    grey = images.sum(3, dtype=np.float64)
    grey = _SIDE * grey - grey.sum(1, keepdims=True)
    grey = _SIDE * grey - grey.sum(2, keepdims=True)
    return grey.reshape(len(images), _SIDE**2)


def _correlations(images: np.ndarray, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    first, second = _signatures(images[rows]), _signatures(images[others])
    return (first * second).sum(1) / np.sqrt((first**2).sum(1) * (second**2).sum(1)).clip(min=1)


def _chunks(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, len(rows) // _CHUNK + 1)


def _to_the_first_equal(values: np.ndarray) -> Pairs:
    _, first, member = np.unique(values, return_index=True, return_inverse=True)
    return np.stack([np.arange(len(values)), first[member]])


def _components(links: Pairs, count: int) -> np.ndarray:
    """A number for each row, which it shares with all that are linked to it."""
    graph = coo_array((np.ones(links.shape[1]), tuple(links)), shape=(count, count))
    return connected_components(graph, directed=False)[1]
