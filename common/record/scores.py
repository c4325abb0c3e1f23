"""The final model's scores, as results.json holds them. Rates are in percent, and None stands for undefined."""

from typing import Any

from pydantic import BaseModel

Interval = tuple[float, float]


class Scores(BaseModel):
    images: int
    groups: int
    accuracy: float
    balanced_accuracy: float
    auc: float | None
    calibration_error: float
    sensitivity: dict[str, float | None]
    specificity: dict[str, float | None]
    confusion: list[list[int]]  # Rows are true classes.
    intervals: dict[str, Interval | None]


class Evaluation(BaseModel):
    overall: Scores
    per_domain: dict[str, Scores]
    per_site: dict[str, Scores] = {}  # of a deployed run
    unscored_sites: dict[str, str] = {}
    by_image: list[str] = []  # the domains whose patients are not known

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)
