"""What the server learns about the federation before it trains: names and counts, never images."""

from pydantic import BaseModel

CHANGED_IMAGES = "The images or their labels have changed since this run began, so it cannot go on."


class Member(BaseModel, frozen=True):
    name: str
    train: tuple[int, ...]  # its training images in each task; 0 before it joins
    arrived: tuple[int, ...]  # those of them that are new in that task
    scored: tuple[int, ...]  # the images that it scores in each task
    ahead: tuple[int, ...] = ()  # likewise, of domains that the model has not learnt by then
    calibration: int = 0  # the images on which it calibrates the final model
    domains: tuple[str, ...] = ()  # those that a simulated client trains on


class Account(BaseModel, frozen=True):
    """What became of the user's files."""

    reading: str = ""  # a line that says what was taken for domains, classes and splits
    passed_over: str = ""  # a line that counts the files that are not used, by the reason
    lost: int = 0  # those of them that may be images which their owner wants used
    listing: str = ""  # a fingerprint of the files' names, labels and splits


class Roster(BaseModel, frozen=True):
    domains: tuple[str, ...]
    classes: tuple[str, ...]
    target: str | None = None
    hold_out: str | None = None
    members: tuple[Member, ...]
    fingerprint: str
    # Of each domain whose test images are cut from its own: a later run can score it only while it is unchanged.
    cut: dict[str, str]
    earlier: str = ""  # the fingerprint that a run on the earlier domains alone would have
    class_tasks: tuple[int, ...] = ()  # as in the settings
    held: dict[str, tuple[str, ...]] = {}  # the domains of each real site
    common_classes: tuple[str, ...] = ()  # those that `min-group` real sites have
    unscored: tuple[str, ...] = ()  # the real sites that have too few patients to send all their scores
    has_groups: bool = False
    ungrouped: tuple[str, ...] = ()  # the domains that have no groups, at one site or more
    by_image: tuple[str, ...] = ()  # those whose patients are not known, at one site or more
    notes: tuple[str, ...] = ()  # what the user should be warned of
    account: Account = Account()
