"""What this process is busy with. A real site reports it, so that its operator can tell slow from hung."""

import time
from dataclasses import dataclass, field


@dataclass
class Activity:
    doing: str = "starting"
    images: int = 0  # that it has gone through in doing so
    moved_at: float = field(default_factory=time.monotonic)

    def begin(self, doing: str) -> None:
        self.doing = doing
        self.images = 0
        self.moved_at = time.monotonic()

    def advance(self, images: int) -> None:
        self.images += images
        self.moved_at = time.monotonic()


activity = Activity()
