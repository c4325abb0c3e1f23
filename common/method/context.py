"""What both halves of a method know about their run."""

from dataclasses import dataclass
from typing import Any, Generic

from torch import nn
from typing_extensions import TypeVar

from fedshift.common.config.options import MethodOptions
from fedshift.common.config.settings import Settings

# A half may name the types of its method's options and model, as in `Client[Options, Network]`.
Options = TypeVar("Options", bound=MethodOptions, default=Any)
Model = TypeVar("Model", bound=nn.Module, default=Any)


@dataclass(frozen=True)
class Setup(Generic[Options]):
    """What is fixed for a whole run. `options` is an instance of the method's own settings class."""

    settings: Settings
    options: Options
    classes: tuple[str, ...]

    @property
    def sources(self) -> list[str]:
        """The labelled domains of an adaptation run, in name order. Each is a client of the same name."""
        return sorted(name for name in self.settings.domains if name != self.settings.target)


@dataclass(frozen=True)
class Turn:
    """Where a run stands."""

    task: int = 0  # an index into `settings.domains`; always 0 in a scenario with one task
    round: int = 1  # within the task, counted from 1
    stage: str = ""
    clients: int = 1  # that have training images in this task, whether or not this round has sampled them
