"""Which model an adaptation has delivered, and why, as results.json holds it. Nothing here imports torch."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

NOT_DELIVERED = "not-delivered"  # the folder of the other model

# Each reason, with whether it speaks for the adapted model, and its words.
REASONS = {
    "labels-for": (True, "it labels the target's few labelled images better"),
    "labels-against": (False, "the adapted one labels the target's few labelled images no better"),
    "shares-for": (True, "its class shares are nearer to those that the target gave"),
    "shares-against": (False, "the adapted one's class shares are no nearer to those that the target gave"),
    "clusters": (True, "the target's images form clusters, and its labels follow them better"),
    "class-lost": (False, "the adapted one has all but lost a class"),
    "no-clusters": (False, "the target's images form no clear clusters, so nothing can tell that adapting helped"),
    "no-gain": (False, "the adapted one's labels follow the target's clusters no better"),
    "overruled": (False, "the adapted one relabels whole clusters, and nothing can tell whether rightly"),
    "no-evidence": (False, "the target sent no evidence"),
}


class Choice(BaseModel):
    delivered: Literal["adapted", "start"]
    reason: str
    corrected: bool = False  # whether the start is corrected for the class shares that the target gave

    @classmethod
    def because(cls, reason: str, corrected: bool = False) -> Self:
        return cls(delivered="adapted" if REASONS[reason][0] else "start", reason=reason, corrected=corrected)

    def describe(self, folder: Path) -> list[str]:
        start = "the model from before adapting" + (", corrected for the given class shares" if self.corrected else "")
        models = ["the adapted model", start]
        delivered, other = models if self.delivered == "adapted" else reversed(models)
        return [f"Delivered {delivered}: {REASONS[self.reason][1]}.", f"In {folder / NOT_DELIVERED} is {other}."]
