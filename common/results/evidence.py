"""What a target can tell of an adaptation without labels, as results.json holds it. Nothing here imports torch."""

from pydantic import BaseModel

from fedshift.common.text import shown

_MOST_CLASSES = 8  # that are printed


class Evidence(BaseModel):
    """Shares are in percent, and None stands for unknown. docs/guides/adapting.md defines each figure."""

    images: int
    distance: float | None
    unfamiliar: float | None
    shares_before: dict[str, float] | None
    shares_after: dict[str, float]
    changed: int | None
    agreement: float
    warnings: list[str] = []

    def describe(self) -> list[str]:
        lines = [f"Evidence without labels, from the target's {self.images:,} images:"]
        if self.distance is not None:
            lines.append(
                f"  They lie {self.distance:.1f} times as far from the sources as the sources' own images do; "
                f"{self.unfamiliar:.0f}% are unlike any of those."
            )
        if self.changed is not None:
            lines.append(f"  Adaptation changed {self.changed:,} predictions ({self.changed / self.images:.1%}).")
        lines.append(f"  Similar images get the same label with an agreement of {self.agreement:.2f}; 0 is chance.")
        return [*lines, f"  Predicted shares (%): {self._shares()}"]

    def _shares(self) -> str:
        """Of the classes that moved most."""
        before = self.shares_before or self.shares_after
        after = self.shares_after
        names = sorted(after, key=lambda name: -abs(after[name] - before[name]))[:_MOST_CLASSES]
        earlier = {name: f"{before[name]:.0f} to " if self.shares_before else "" for name in names}
        parts = [f"{shown(name)} {earlier[name]}{after[name]:.0f}" for name in after if name in names]
        return ", ".join(parts) + (", …" if len(after) > len(names) else "")
