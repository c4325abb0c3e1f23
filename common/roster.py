"""What the server learns about the federation before it trains: names and counts, never images."""

from pydantic import BaseModel


class Member(BaseModel, frozen=True):
    name: str
    train: tuple[int, ...]  # its training images in each task; 0 before it joins
    arrived: tuple[int, ...]  # those of them that are new in that task
    scored: tuple[int, ...]  # the images that it scores in each task


class Roster(BaseModel, frozen=True):
    domains: tuple[str, ...]
    classes: tuple[str, ...]
    target: str | None
    members: tuple[Member, ...]
    fingerprint: str
    # Of each domain whose test images are cut from its own: a later run can score it only while it is unchanged.
    cut: dict[str, str]
    earlier: str = ""  # the fingerprint that a run on the earlier domains alone would have
    notes: tuple[str, ...] = ()  # what the user should know about how the data was read
