"""The values that pass between a schedule and the two halves of a method."""

from dataclasses import dataclass, field
from typing import Any, Literal

from fedshift.common.config.settings import Settings
from fedshift.common.wire import WEIGHTS, Tensors

Audience = Literal["sampled", "arrivals", "sources", "one-source", "target"]


@dataclass(frozen=True)
class Setup:
    """What is fixed for a whole run. `options` is an instance of the method's own settings class."""

    settings: Settings
    options: Any
    classes: tuple[str, ...]

    @property
    def sources(self) -> list[str]:
        """The labelled domains of an adaptation run, in name order. Each is a client of the same name."""
        return sorted(name for name in self.settings.domains if name != self.settings.target)


@dataclass(frozen=True)
class Turn:
    """Where a run stands."""

    task: int = 0  # an index into `settings.domains`; always 0 in adaptation
    round: int = 1  # within the task, counted from 1
    stage: str = ""


@dataclass(frozen=True)
class Stage:
    """One exchange in a round: each client in the audience `to` runs the client half's method `name`."""

    name: str
    to: Audience
    send_weights: bool = True
    needs: Literal["all", "one", "none"] = "one"  # With fewer usable replies than this, the run fails.
    attempts: int = 1  # A client whose reply is dropped is asked again, up to this many times in all.


@dataclass(frozen=True)
class Sent:
    """Declares something besides weights that leaves a site. A site must opt in to anything `per_image`."""

    description: str
    per_image: bool = False


@dataclass(frozen=True)
class Update:
    """A client's reply: named groups of tensors, such as "weights", and how many images stand behind them."""

    client: str
    examples: int
    records: dict[str, Tensors] = field(default_factory=dict)

    @property
    def weights(self) -> Tensors:
        return self.records[WEIGHTS]
