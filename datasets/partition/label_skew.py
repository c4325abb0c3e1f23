"""Cutting one domain into clients that each have their own mix of classes. A patient stays with one client."""

import numpy as np

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.training.seeds import generator
from fedshift.datasets.partition.clients import Split, TooManyClientsError
from fedshift.datasets.partition.domain import Domain
from fedshift.datasets.partition.flower_datasets import shards_by_partitioner
from fedshift.datasets.partition.splits import MINIMUM_SHARD, deal_classes, deal_groups, topped_up


def cut_by_class(name: str, domain: Domain, split: Split, clients: int, settings: Settings) -> list[Split]:
    """Each class is shared out by its own Dirichlet draw, unless there is a `partitioner`. Without either, evenly."""
    if len(split.train) < MINIMUM_SHARD * clients:
        raise _too_many(name, f"{len(split.train)} training images", clients)
    rng = generator(settings.seed, "label skew", name)
    if settings.partitioner:
        shards = shards_by_partitioner(settings.partitioner, name, domain, split.train, clients, rng)
        return with_held_out_images(domain, split, shards, rng)
    classes = domain.strata.max() + 1
    if settings.label_skew:
        shares = rng.dirichlet(np.full(clients, settings.label_skew), classes).T
    else:
        shares = np.full((clients, classes), 1 / clients)
    if settings.epsilon:
        return _cut_by_hash(name, domain, split, shares, settings)
    if domain.together is None:
        shards = topped_up(deal_classes(split.train, domain.strata, shares, rng), rng)
    else:
        shards = deal_groups(split.train, domain.strata, domain.together, shares, rng, least=MINIMUM_SHARD)
        if min(map(len, shards)) < MINIMUM_SHARD:
            raise _too_many(name, f"{len(np.unique(domain.together[split.train]))} training groups", clients)
    return with_held_out_images(domain, split, shards, rng)


def with_held_out_images(
    domain: Domain, split: Split, shards: list[np.ndarray], rng: np.random.Generator
) -> list[Split]:
    """A client gets the same share of a class's held-out images as it has of its training images."""
    counts = np.array([np.bincount(domain.strata[rows], minlength=domain.strata.max() + 1) for rows in shards])
    counts[:, counts.sum(0) == 0] = 1
    shares = counts / counts.sum(0)

    def dealt(rows: np.ndarray) -> list[np.ndarray]:
        if domain.together is None or not len(rows):
            return [np.array(sorted(part), dtype=np.int64) for part in deal_classes(rows, domain.strata, shares, rng)]
        return deal_groups(rows, domain.strata, domain.together, shares, rng, least=0)

    return list(map(Split, shards, dealt(split.scored), dealt(split.calibration)))


def _cut_by_hash(name: str, domain: Domain, split: Split, shares: np.ndarray, settings: Settings) -> list[Split]:
    """Under differential privacy, an image's client may depend on no other image."""
    groups = domain.group_of(np.arange(len(domain.labels))).tolist()
    if settings.label_skew and len(set(zip(groups, domain.labels.tolist(), strict=True))) > len(set(groups)):
        raise UserError(
            f"With `epsilon`, label-skew needs each group to be of one class, but one in '{name}' is of several."
        )
    bounds = shares.cumsum(0)[:-1, domain.strata]
    owner = (domain.hash_draws(settings.seed, "shards") > bounds).sum(0)
    return [Split(*(rows[owner[rows] == client] for rows in split)) for client in range(len(shares))]


def _too_many(name: str, what: str, clients: int) -> UserError:
    return TooManyClientsError(
        f"The {what} of '{name}' cannot go to {clients} clients: each needs {MINIMUM_SHARD} images, and a group "
        "stays whole. Use fewer clients."
    )
