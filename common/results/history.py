"""The steps behind a model, as results.json holds them. Nothing here imports torch."""

from typing import Any, Literal

from pydantic import BaseModel


class Event(BaseModel):
    action: Literal["trained", "adapted", "withdrew", "set a threshold"]
    run: str  # the name of its folder
    method: str
    versions: list[str]  # of fedshift, on every machine that took part
    domains: list[str]  # that were learnt, adapted to or withdrawn
    sites: list[str] = []  # likewise, of real sites
    absent: list[str] = []  # real sites that were asked to train, and never did
    classes: list[str] = []  # that were added or withdrawn
    privacy: dict[str, Any] = {}
