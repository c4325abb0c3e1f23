"""How many images of each domain a model labels rightly. Clients send this whenever a round is scored."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Tally:
    correct: Counter[str] = field(default_factory=Counter)
    total: Counter[str] = field(default_factory=Counter)
    # The part of each that is of classes which are new in this task
    new_correct: Counter[str] = field(default_factory=Counter)
    new_total: Counter[str] = field(default_factory=Counter)

    def as_metrics(self) -> dict[str, Any]:
        kinds = list(vars(self)) if self.new_total else ["correct", "total"]
        return {f"{kind}/{domain}": vars(self)[kind][domain] for domain in self.total for kind in kinds}

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, Any]) -> "Tally":
        """Other metrics are passed over."""
        tally = cls()
        for key, count in metrics.items():
            kind, _, domain = key.partition("/")
            if kind in vars(tally):
                vars(tally)[kind][domain] = count
        return tally

    def is_possible(self) -> bool:
        if not all(isinstance(count, int) for counts in vars(self).values() for count in counts.values()):
            return False
        return all(
            total > 0
            and 0 <= self.new_correct[domain] <= self.new_total[domain]
            and 0 <= self.correct[domain] - self.new_correct[domain] <= total - self.new_total[domain]
            for domain, total in self.total.items()
        )
