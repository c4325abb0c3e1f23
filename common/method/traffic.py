"""What travels in a round: its stages, the records that each returns, and how the server reduces them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from fedshift.common.protocol.records import WEIGHTS, Tensors

Audience = Literal["sampled", "arrivals", "sampled-arrivals", "sources", "one-source", "target"]
NEW_IMAGES_ONLY = ("arrivals", "sampled-arrivals")  # A client in these audiences has only what the task has brought.
Reduction = Literal["sum", "mean", "equal-mean", "gather"]


@dataclass(frozen=True)
class Sent:
    """Declares a record that leaves a site."""

    description: str  # what it reveals
    per_image: bool = False  # A site must opt in to a record that describes single images.
    # "mean" weighs each client by its images. With "gather", the server half gets each client's own.
    reduce: Reduction = "gather"
    # From the server half and a client's name to tensors of the right shapes, or to none if this run does not send it.
    # Without it, "weights" are like the model's, and another gathered record may have any shapes.
    like: Callable[[Any, str], Tensors] | None = None
    # From the record and its number of images to a reason to drop it. It may be slow: only real sites' replies get it.
    audit: Callable[[Tensors, int], str | None] | None = None
    # For differential privacy, of a float64 sum: the most that one image adds to its L2 norm, over all its tensors.
    # The client half must multiply each image's part by `data.shares`.
    sensitivity: float | None = None


MEAN_WEIGHTS = {WEIGHTS: Sent("the model's weights", reduce="mean")}
OWN_WEIGHTS = {WEIGHTS: Sent("the model's weights")}


@dataclass(frozen=True)
class Stage:
    """One exchange in a round: each client in the audience `to` runs the client half's method `name`."""

    name: str
    to: Audience
    send_weights: bool = True
    needs: Literal["all", "one", "none"] = "one"  # With fewer usable replies than this, the run fails.
    attempts: int = 1  # A client whose reply is dropped is asked again, up to this many times in all.
    returns: Mapping[str, Sent] = field(default_factory=MEAN_WEIGHTS.copy, hash=False)
    # Under differential privacy: its share of the run's budget, and whether a client releases its sum in each of a
    # task's `rounds`, or only once. If it sends weights, the sensitivity must hold for any weights and any broadcast.
    budget: float = 1.0
    every_round: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.budget <= 1:
            raise ValueError(f"The budget of '{self.name}' must be above 0 and at most 1, not {self.budget!r}")
        for name, sent in self.returns.items():
            if sent.reduce not in ("sum", "mean", "equal-mean", "gather"):
                raise ValueError(f"'{name}' must be reduced by sum, mean, equal-mean or gather, not {sent.reduce!r}")
            if sent.reduce != "gather" and sent.like is None and name != WEIGHTS:
                raise ValueError(f"'{name}' is added up, so it needs `like`, which gives its shapes")


@dataclass(frozen=True)
class Update:
    """A client's reply: named groups of tensors, such as "weights", and how many images stand behind them."""

    client: str
    examples: int
    records: dict[str, Tensors] = field(default_factory=dict)

    @property
    def weights(self) -> Tensors:
        return self.records[WEIGHTS]


@dataclass(frozen=True)
class Replies:
    """All the usable replies to a stage."""

    totals: dict[str, Tensors]  # the sums and means
    updates: list[Update]  # in name order, each with its gathered records
    noise: float = 0.0  # under differential privacy, the standard deviation of the noise in each value of the totals
