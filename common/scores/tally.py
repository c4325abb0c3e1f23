"""How many images of each domain a model labels rightly. Clients send this whenever a round is scored."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Tally:
    correct: Counter[str] = field(default_factory=Counter)
    total: Counter[str] = field(default_factory=Counter)

    def as_metrics(self) -> dict[str, Any]:
        return {f"{kind}/{domain}": counts[domain] for domain in self.total for kind, counts in vars(self).items()}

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
        if not all(isinstance(count, int) for count in (*self.correct.values(), *self.total.values())):
            return False
        return all(total > 0 and 0 <= self.correct[domain] <= total for domain, total in self.total.items())
