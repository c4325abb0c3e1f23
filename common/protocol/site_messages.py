"""What a real site and the server tell each other before training, and how a site's images map onto tasks."""

import time
from collections.abc import Collection, Sequence
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt

from fedshift.common.privacy.plan import MaskingPlan
from fedshift.common.protocol.activity import Activity
from fedshift.common.version import VERSION

SiteRole = Literal["any", "source", "target"]
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$"  # Such a name is safe as a file name and in a command.
Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Text = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]+$")]

Version = Annotated[str, Field(pattern=r"^[A-Za-z0-9.+!_-]{1,60}$")]

PROTOCOL = 4  # Server and sites must agree on it.
IDLE = "idle"
# The server sets these for the runs that it starts: the folder of the sites' heartbeats, and the key to sign with.
HEARTBEATS_VARIABLE = "FEDSHIFT_HEARTBEATS"
SIGNING_KEY_VARIABLE = "FEDSHIFT_SIGNING_KEY"


class Software(BaseModel, frozen=True):
    """Which fedshift a machine runs."""

    protocol: int
    version: Version

    @classmethod
    def own(cls) -> "Software":
        return Software(protocol=PROTOCOL, version=VERSION)

    def conflict_with_server(self, server: "Software") -> str | None:
        if self.protocol == server.protocol:
            return None
        return (
            f"The site runs fedshift {self.version} (protocol {self.protocol}), and the server {server.version} "
            f"(protocol {server.protocol}). Install the same fedshift on both."
        )


class Heartbeat(Software, frozen=True):
    """What a site tells the server every few seconds. Without `doing`, it only asks whether it is welcome."""

    site: Name
    doing: Annotated[str, Field(pattern=r"^[ -~]{1,200}$")] | None = None
    message: str = ""  # the id of the message in hand
    images: NonNegativeInt = 0
    still_for: float = 0.0  # seconds since it last got further
    idle_for: float = 0.0  # seconds between the first and the last time that it found no message
    waits: bool = False  # It wants no answer until a message is there for it, or a few seconds have passed.
    invitation: str = ""  # with `key`, to enrol that public key; without, to ask whether it still could
    key: str = ""
    state: str = ""  # at a site with a budget, a name for its state folder

    @classmethod
    def of(cls, site: str, activity: Activity | None = None, message: str = "", idle_for: float = 0.0) -> Self:
        heartbeat = cls(**Software.own().model_dump(), site=site, message=message, idle_for=idle_for)
        if activity is None:
            return heartbeat
        still_for = time.monotonic() - activity.moved_at
        return heartbeat.model_copy(update={"doing": activity.doing, "images": activity.images, "still_for": still_for})


class Welcome(Software, frozen=True):
    """The server's answer to a heartbeat. Only an enrolled site gets more than the version."""

    key: str = ""  # the public key with which the server signs its messages
    peers: dict[Name, str] | None = None  # the sites' public keys
    given_up: tuple[str, ...] = ()  # the ids of this site's latest messages that no run waits for any more


class DomainReport(BaseModel, frozen=True):
    classes: tuple[Text, ...]
    labelled: bool  # whether every image is
    train: NonNegativeInt
    scored: NonNegativeInt  # in adaptation, if the site is the target
    calibration: NonNegativeInt = 0
    spared: NonNegativeInt = 0  # those of the training images that calibrate instead, unless the site is the target
    has_groups: bool = False
    by_image: bool = False  # whether its patients are unknown
    keeps_scores: bool = False  # whether it has too few patients to score, and so says that it has no such images
    cut: str | None  # a fingerprint, if its test images are cut from its own


class SiteReport(Software, frozen=True):
    name: Name
    role: SiteRole
    domains: dict[Text, DomainReport] = Field(min_length=1)
    images: str  # a fingerprint of the data
    frozen: str  # a fingerprint of the backbone's frozen part
    passed_over: NonNegativeInt = 0  # files
    lost: NonNegativeInt = 0  # those of them that may be images


class RunPlan(BaseModel, frozen=True):
    """What the server has agreed. With the settings, it is all that a site needs to take up a run at any point."""

    run: Name
    earlier_run: Name | None
    classes: tuple[str, ...]
    images: dict[str, str]  # each site's fingerprint, so that it can tell if its images have changed
    common_classes: tuple[str, ...] = ()  # those that enough sites have to hide each other in a masked sum
    plan: MaskingPlan = MaskingPlan()


def retained(held: list[str], retain: str) -> list[str]:
    """The domains that a client keeps when a new one arrives."""
    return {"all": held, "previous": held[-1:], "none": []}[retain]


def trained_on(order: Sequence[str], held: Collection[str], retain: str) -> list[list[str]]:
    """A site's training domains in each task. It joins at its first, and keeps what it has while it gets none."""
    tasks: list[list[str]] = [[]]
    for domain in order:
        tasks.append([*retained(tasks[-1], retain), domain] if domain in held else tasks[-1])
    return tasks[1:]
