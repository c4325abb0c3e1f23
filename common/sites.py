"""What a real site and the server tell each other before training, and how a site's images map onto tasks."""

from collections.abc import Collection, Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeInt

Role = Literal["any", "source", "target"]
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$"  # Such a name is safe as a file name and in a command.
Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Text = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]+$")]

PROTOCOL = 1  # Server and sites must agree on it.


class DomainReport(BaseModel, frozen=True):
    classes: tuple[Text, ...]
    labelled: bool  # whether every image is
    train: NonNegativeInt
    scored: NonNegativeInt  # in adaptation, if the site is the target
    cut: str | None  # a fingerprint, if its test images are cut from its own


class SiteReport(BaseModel, frozen=True):
    protocol: int
    name: Name
    role: Role
    domains: dict[Text, DomainReport] = Field(min_length=1)
    images: str  # a fingerprint of the data
    frozen: str  # a fingerprint of the backbone's frozen part


class Charter(BaseModel, frozen=True):
    """What the server has agreed. With the settings, it is all that a site needs to take up a run at any point."""

    run: Name
    earlier_run: Name | None
    classes: tuple[str, ...]
    images: dict[str, str]  # each site's fingerprint, so that it can tell if its images have changed


def retained(held: list[str], retain: str) -> list[str]:
    """The domains that a client keeps when a new one arrives."""
    return {"all": held, "previous": held[-1:], "none": []}[retain]


def trained_on(order: Sequence[str], held: Collection[str], retain: str) -> list[list[str]]:
    """A site's training domains in each task. It joins at its first, and keeps what it has while it gets none."""
    tasks: list[list[str]] = [[]]
    for domain in order:
        tasks.append([*retained(tasks[-1], retain), domain] if domain in held else tasks[-1])
    return tasks[1:]
