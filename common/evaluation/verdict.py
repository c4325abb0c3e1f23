"""A table of scores for people, and warnings about a model that should not be used. Nothing here imports torch."""

from collections.abc import Collection

from fedshift.common.evaluation.operating_point import Rate, predictive_values
from fedshift.common.results.scores import RATES, Evaluation, Interval, Scores
from fedshift.common.text import some

_MOST_CLASSES = 4  # that each get a column
CAPTION = "Brackets hold 95% intervals. Sensitivity is the share of a class's images that the model finds."


def with_interval(value: float | None, interval: Interval | None, digits: int) -> str:
    if value is None:
        return "–"
    return f"{value:.{digits}f}" + (f" ({interval[0]:.{digits}f}–{interval[1]:.{digits}f})" if interval else "")


def _rows(evaluation: Evaluation) -> list[tuple[str, Scores]]:
    """Sites get rows of their own where they are not the domains."""
    rows = list(evaluation.per_domain.items())
    rows += [(f"site {n}", each) for n, each in evaluation.per_site.items() if each != evaluation.per_domain.get(n)]
    return rows if len(rows) == 1 else [*rows, ("overall", evaluation.overall)]


def scores_table(evaluation: Evaluation, cases: str = "images") -> list[list[str]]:
    """With many classes it names only the one that is found least."""
    classes = list(evaluation.overall.sensitivity)
    is_few = len(classes) <= _MOST_CLASSES
    by_class = [f"sensitivity, {name}" for name in classes] if is_few else ["lowest sensitivity"]
    lines = [["", cases, "accuracy", "balanced accuracy", "AUC", *by_class, "calibration error"]]
    for name, scores in _rows(evaluation):
        figures = [
            with_interval(getattr(scores, key), scores.interval(key), digits)
            for key, digits in (("accuracy", 1), ("balanced_accuracy", 1), ("auc", 3))
        ]
        found = [
            with_interval(scores.sensitivity[each], scores.class_interval("sensitivity", each), 1) for each in classes
        ]
        if not is_few:
            known = [(value, label) for label, value in scores.sensitivity.items() if value is not None]
            found = ["{:.1f}, {}".format(*min(known)) if known else "–"]
        lines.append([name, str(scores.images), *figures, *found, f"{scores.calibration_error:.1f}"])
    return lines


def operating_table(
    evaluation: Evaluation, name: str, prevalence: float | None, cases: str = "images"
) -> list[list[str]]:
    """One class against the rest. The predictive values are at the `prevalence`, if there is one."""
    lines = [["", cases, name, "sensitivity", "specificity", *(["PPV", "NPV"] if prevalence else [])]]
    for row, scores in _rows(evaluation):
        rates = [Rate(getattr(scores, rate)[name], scores.class_interval(rate, name)) for rate in RATES]
        rates += predictive_values(scores, name, prevalence) if prevalence else ()
        sizes = scores.images, scores.images_by_class()[name]
        lines.append([row, *map(str, sizes), *(with_interval(*rate, 1) for rate in rates)])
    return lines


def unknown_patients(domains: Collection[str]) -> str:
    return (
        f"No patients are known in {some(domains)}, so these figures are by image. They are too good if a patient has "
        "several images. Name the patients with `group-by`, or set group-by=none if each image is of another patient."
    )


def warnings_about(evaluation: Evaluation) -> list[str]:
    warnings = [unknown_patients(evaluation.by_image)] if evaluation.by_image else []
    for name, scores in _rows(evaluation):
        where = "Overall" if scores is evaluation.overall else f"At {name}"
        sizes = scores.images_by_class()
        if missed := [label for label, value in scores.sensitivity.items() if value == 0]:
            warnings.append(
                f"{where}, the model never finds {some(missed)}: "
                f"its sensitivity is 0, on {sum(sizes[label] for label in missed):,} image(s)."
            )
        largest = max(sizes, key=lambda label: sizes[label])
        right = round(scores.accuracy * scores.images / 100)
        # A balanced model gives up some accuracy to find the rare classes.
        finds_the_rare = scores.balanced_accuracy > 50 + 50 / sum(size > 0 for size in sizes.values())
        if right <= sizes[largest] < scores.images and not finds_the_rare:
            warnings.append(
                f"{where}, the model's accuracy of {scores.accuracy:.1f}% is no better than always answering with "
                f"the largest class, {largest} ({100 * sizes[largest] / scores.images:.1f}%). "
                f"Its balanced accuracy is {scores.balanced_accuracy:.1f}%."
            )
    return warnings
