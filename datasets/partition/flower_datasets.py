"""Cutting a domain with a partitioner of Flower Datasets, which is an optional dependency."""

import ast
import inspect
from importlib import import_module
from typing import Any

import numpy as np

from fedshift.common.errors import UserError, suggest
from fedshift.common.text import shown
from fedshift.datasets.partition.domain import Domain
from fedshift.datasets.partition.splits import MINIMUM_SHARD


def shards_by_partitioner(
    call: str, name: str, domain: Domain, rows: np.ndarray, clients: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """The partitioner gets a shuffled table with a line for each group, labelled with the group's commonest class."""
    try:
        partitioners = import_module("flwr_datasets.partitioner")
        tables = import_module("datasets")  # Hugging Face's, which comes with it
    except ImportError as error:
        raise UserError(f"`partitioner` needs Flower Datasets: pip install flwr-datasets ({error})") from None
    kind, arguments = parse_call(call)
    if kind not in partitioners.__all__:
        raise UserError(f"Flower Datasets has no partitioner '{kind}'. {suggest(kind, partitioners.__all__)}")
    ours = {"num_partitions": clients, "partition_by": "label", "seed": int(rng.integers(2**31))}
    if taken := ours.keys() & arguments.keys():
        raise UserError(f"Leave {min(taken)} out of `partitioner`. It follows from the run's other settings.")
    build = getattr(partitioners, kind)
    arguments |= {key: value for key, value in ours.items() if key in inspect.signature(build).parameters}

    groups, member = np.unique(rows if domain.together is None else domain.together[rows], return_inverse=True)
    content = np.zeros((len(groups), domain.strata.max() + 1), dtype=np.int32)
    np.add.at(content, (member, domain.strata[rows]), 1)
    order = rng.permutation(len(groups))
    try:
        partitioner = build(**arguments)
        partitioner.dataset = tables.Dataset.from_dict({"group": order, "label": content.argmax(1)[order]})
        parts = [list(partitioner.load_partition(number)["group"]) for number in range(partitioner.num_partitions)]
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{kind} cannot cut '{name}': {error}") from None
    shards = [rows[np.isin(member, part)] for part in parts]
    _check(f"{kind} cuts '{name}'", shards, clients)
    return shards


def parse_call(call: str) -> tuple[str, dict[str, Any]]:
    """A class's name and its arguments. They are read as literals, so a stored run cannot run code through them."""
    try:
        match ast.parse(call.strip(), mode="eval").body:
            case ast.Name(id=kind):
                return kind, {}
            case ast.Call(func=ast.Name(id=kind), args=[], keywords=keywords) if all(each.arg for each in keywords):
                return kind, {str(each.arg): ast.literal_eval(each.value) for each in keywords}
    except (SyntaxError, TypeError, ValueError):
        pass
    raise UserError(f"partitioner={shown(call)} is not of the form ShardPartitioner(num_shards_per_partition=2).")


def _check(what: str, shards: list[np.ndarray], clients: int) -> None:
    if len(shards) != clients:
        raise UserError(f"{what} into {len(shards)} parts, but it goes to {clients} clients. Set clients-per-domain.")
    if min(map(len, shards)) < MINIMUM_SHARD:
        raise UserError(f"{what} so that a client has fewer than {MINIMUM_SHARD} training images. Use fewer clients.")
    if len(np.unique(np.concatenate(shards))) < sum(map(len, shards)):
        raise UserError(f"{what} so that clients share images. Choose another partitioner.")
