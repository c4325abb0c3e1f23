"""Reducing replies one at a time, so that no more than one needs to be in memory."""

from collections.abc import Mapping
from dataclasses import replace

from fedshift.common.method.traffic import Replies, Sent, Update
from fedshift.common.method.weights import RunningMean, RunningSum


class Reducer:
    """Rounding depends on the order of the updates, so they are always added in name order."""

    def __init__(self, returns: Mapping[str, Sent]) -> None:
        self._reductions = {name: sent.reduce for name, sent in returns.items() if sent.reduce != "gather"}
        self._running: dict[str, RunningSum] = {}
        self._updates: list[Update] = []

    def add(self, update: Update) -> None:
        gathered = dict(update.records)
        for name, reduction in self._reductions.items():
            if name in gathered:
                running = self._running.setdefault(name, RunningSum() if reduction == "sum" else RunningMean())
                running.add(gathered.pop(name), update.examples if reduction == "mean" else 1)
        self._updates.append(replace(update, records=gathered))

    def replies(self) -> Replies:
        return Replies({name: running.result() for name, running in self._running.items()}, self._updates)
