"""Where a deployed run stands at this moment. Nothing here imports torch."""

import time

from pydantic import BaseModel

STATUS_FILE = "standing.json"


class RunStatus(BaseModel):
    round: str
    step: str
    since: float
    written: float
    sites: dict[str, str]  # what each site that was asked is doing

    def describe(self) -> str:
        return f"{self.round}, {self.step} for {time.time() - self.since:.0f} s"
