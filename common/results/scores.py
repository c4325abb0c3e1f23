"""The final model's scores, as results.json holds them. Rates are in percent, and None stands for undefined."""

from typing import Any

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer, model_validator

Interval = tuple[float, float]

RATES = "sensitivity", "specificity"
_MOST_CLASSES = 100  # With more, a file leaves out the empty cells of `confusion`, and undefined intervals by class.
_CELLS = "confusion_cells"


class Scores(BaseModel, allow_inf_nan=False):
    images: int
    groups: int
    accuracy: float
    balanced_accuracy: float
    auc: float | None
    calibration_error: float
    sensitivity: dict[str, float | None]
    specificity: dict[str, float | None]
    confusion: list[list[int]]  # Rows are true classes.
    unplaced: list[int] = []  # for each true class, the images that real sites have left out of `confusion`
    intervals: dict[str, Interval | dict[str, Interval | None] | None]  # Those of the RATES are by class.

    def interval(self, figure: str) -> Interval | None:
        found = self.intervals[figure]
        return None if isinstance(found, dict) else found

    def class_interval(self, rate: str, name: str) -> Interval | None:
        found = self.intervals.get(rate)
        return found.get(name) if isinstance(found, dict) else None

    def without_the_sensitivity_for(self, name: str) -> None:
        self.sensitivity[name] = None
        if isinstance(by_class := self.intervals.get("sensitivity"), dict):
            by_class[name] = None

    @model_serializer(mode="wrap")
    def _with_only_its_cells(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        values = dump(self)
        if len(self.confusion) > _MOST_CLASSES:
            rows = enumerate(values.pop("confusion"))
            values[_CELLS] = [[true, given, n] for true, row in rows for given, n in enumerate(row) if n]
            for rate in values["intervals"].keys() & RATES:
                values["intervals"][rate] = {name: each for name, each in values["intervals"][rate].items() if each}
        return values

    @model_validator(mode="before")
    @classmethod
    def _with_all_cells(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and _CELLS in values):
            return values
        classes = range(len(values["sensitivity"]))
        cells = {(true, given): n for true, given, n in values[_CELLS]}
        nothing = dict.fromkeys(values["sensitivity"])
        intervals = {key: nothing | each if key in RATES else each for key, each in values["intervals"].items()}
        return values | {
            "intervals": intervals,
            "confusion": [[cells.get((true, given), 0) for given in classes] for true in classes],
        }

    def is_about(self, classes: tuple[str, ...]) -> bool:
        """Whether it has the shape of scores of these classes."""
        lengths = {len(self.confusion), *map(len, self.confusion), len(self.unplaced or classes)}
        has_its_intervals = self.intervals.keys() == {"accuracy", "balanced_accuracy", "auc", *RATES}
        return (
            tuple(self.sensitivity) == tuple(self.specificity) == classes
            and lengths == {len(classes)}
            and has_its_intervals
        )

    def images_by_class(self) -> dict[str, int]:
        unplaced = self.unplaced or [0] * len(self.confusion)
        return {
            name: sum(row) + rest for name, row, rest in zip(self.sensitivity, self.confusion, unplaced, strict=True)
        }


class Evaluation(BaseModel):
    overall: Scores
    per_domain: dict[str, Scores]
    per_site: dict[str, Scores] = {}  # of a deployed run
    unscored_sites: dict[str, str] = {}
    by_image: list[str] = []  # the domains whose patients are not known
    by_group: "Evaluation | None" = None  # with one case for each group, where there are groups

    def as_json(self) -> dict[str, Any]:
        """Empty lists and tables are left out. An undefined figure stays, as None."""
        by_group = {"by_group": self.by_group.as_json()} if self.by_group else {}
        return _without_empty(self.model_dump(mode="json", exclude={"by_group"})) | by_group


def _without_empty(table: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in table.items() if value not in ([], {}) or key == "per_domain"}
    return {key: _without_empty(value) if isinstance(value, dict) else value for key, value in kept.items()}


class OwnFigures(BaseModel):
    """What a real site sends beside its masked counts."""

    site: Scores
    per_domain: dict[str, Scores]
