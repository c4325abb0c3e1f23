"""The record of feature statistics: measuring it at a client, checking it, and adding it up at the server."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fedshift.common.method import Images, Sent, Statistics, Tensors, folds_in, to_device, total
from fedshift.strategies.closed_form.noisy_sums import SENSITIVITY, from_release


def measure(
    features_of: Callable[[Tensor], Tensor], head: nn.Linear, images: Images, parts: Tensor, count: int
) -> list[Statistics]:
    """The sums of each of `count` parts, for solving the `head`. `parts` says which part each image is in."""
    statistics = [Statistics.empty(head.in_features, head.out_features, head.weight.device) for _ in range(count)]
    for batch in images.in_order():
        features = features_of(batch.x)
        for part in parts[batch.index].unique().tolist():
            members = (parts[batch.index] == part).nonzero()[:, 0]
            shares = None if images.shares is None else to_device(images.shares[batch.index[members]], batch.x.device)
            statistics[part].add(features[members], batch.y[members], shares)
    return statistics


def empty_record(head: nn.Linear, grams: Sequence[int] = (), folds: Sequence[int] = ()) -> Tensors:
    """`grams` are the leading axes of the Gram matrices, and `folds` those of the sums and counts."""
    classes, width = head.weight.shape
    shapes = {"gram": [*grams, width * (width + 1) // 2], "sums": [*folds, width, classes], "counts": [*folds, classes]}
    return {name: torch.empty(shape, dtype=torch.float64) for name, shape in shapes.items()}


def sent_statistics(reveals: str, like: Callable[..., Tensors]) -> Sent:
    return Sent(reveals, reduce="sum", like=like, audit=_audit, sensitivity=SENSITIVITY)


def _audit(record: Tensors, images: int) -> str | None:
    """Sums that no images could give would spoil every later solve."""
    if record["gram"].ndim > record["counts"].ndim:  # It has a Gram matrix for each class.
        masks = torch.eye(len(record["counts"]), dtype=torch.float64)
        record = record | {"sums": record["sums"] * masks[:, None], "counts": record["counts"] * masks}
    return None if all(map(_is_possible, folds_in(record))) else "its statistics are not those of any images"


def _is_possible(statistics: Statistics) -> bool:
    images = max(1, int(statistics.counts.sum()))
    within = statistics.within_classes
    within.diagonal().add_(1e-9 * images)
    has_strays = statistics.sums[:, statistics.counts == 0].any()
    return not (statistics.gram.trace() > 1.01 * images or has_strays or torch.linalg.cholesky_ex(within).info)


def miscounted(record: Tensors | None, images: int) -> str | None:
    if record and ((record["counts"] < 0).any() or record["counts"].sum() != images):
        return "its class counts do not add up to its images"
    return None


def for_classes(record: Tensors, old: Sequence[str], new: Sequence[str]) -> Tensors:
    """The same sums for another list of classes. One that `old` lacks has no images."""

    def rearranged(tensor: Tensor, axis: int) -> Tensor:
        rows = tensor.unbind(axis)
        return torch.stack([rows[old.index(name)] if name in old else torch.zeros_like(rows[0]) for name in new], axis)

    gram = rearranged(record["gram"], 0) if record["gram"].ndim > record["counts"].ndim else record["gram"]
    return {"gram": gram, "sums": rearranged(record["sums"], -1), "counts": rearranged(record["counts"], -1)}


def accumulate(state: dict[str, Tensors], record: Tensors, noise: float, sign: int = 1) -> None:
    """Under differential privacy the noisy sums are kept as they were released, with the size of their noise."""
    key = "released" if noise else "statistics"
    earlier = state.get(key, {})
    state[key] = {name: earlier.get(name, 0) + sign * tensor for name, tensor in record.items()}
    if noise:
        variance = float(state.get("noise", {}).get("deviation", 0)) ** 2 + sign * noise**2
        state["noise"] = {"deviation": torch.tensor(math.sqrt(variance), dtype=torch.float64)}


def accumulated(state: dict[str, Tensors]) -> tuple[list[Statistics], float | None]:
    """The sums so far, by fold. Noisy ones are mended first, are kept as "statistics" too, and come with their λ."""
    if "released" not in state:
        return folds_in(state["statistics"]), None
    statistics, ridge = from_release(state["released"], float(state["noise"]["deviation"]))
    state["statistics"] = statistics.as_record()
    return [statistics], ridge


def carried_over(state: dict[str, Tensors], old: Sequence[str], new: Sequence[str]) -> dict[str, Tensors]:
    """The accumulated records of an earlier run's `state`, for another list of classes."""
    return {key: for_classes(state[key], old, new) for key in state.keys() & {"statistics", "released"}}


def summary_of(state: dict[str, Tensors], ridge: Tensor) -> Tensors | None:
    if (record := state.get("statistics")) is None:
        return None
    whole = total(folds_in(record)).as_record() if record["counts"].ndim > 1 else record
    return whole | {"ridge": ridge}
