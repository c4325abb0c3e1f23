"""What a saved model says of its backbone."""

from typing import Any

from pydantic import BaseModel


class Architecture(BaseModel, frozen=True):
    """Enough to rebuild a backbone without its source."""

    name: str
    arguments: dict[str, Any] = {}
    norm_eps: float | None = None
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
