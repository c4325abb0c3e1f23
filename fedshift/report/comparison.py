"""The tables of a comparison, from comparison.json."""

from typing import Any

from fedshift.common.evaluation.verdict import unknown_patients, warnings_about, with_interval
from fedshift.common.results.comparison import ARMS
from fedshift.common.results.results_file import BY_IMAGE
from fedshift.common.results.scores import Evaluation, Scores

FIGURES = {"auc": ("AUC", 3), "balanced_accuracy": ("balanced accuracy (%)", 1)}
CAPTION = (
    "alone: the site by itself. federated: one model for all sites. personal: the model that the site gets, with any "
    "head of its own. pooled: as if the sites could share their images. unseen: the other sites' model. "
    "Brackets hold 95% intervals."
)
GAIN = "personal - alone"


def comparison_table(comparison: dict[str, Any], figure: str) -> list[list[str]]:
    title, digits = FIGURES[figure]
    arms = [arm for arm in ARMS if comparison[arm]]
    lines = [[f"{title}, by image" if comparison["by_image"] else title, "images", *arms, "personal − alone"]]
    for site, federated in comparison["federated"].items():
        scores = [comparison[arm][site] for arm in arms]
        cells = [with_interval(each[figure], None, digits) for each in scores]
        gap = comparison["differences"][GAIN][site][figure]
        lines.append([site, str(federated["images"]), *cells, gap_as_text(gap, digits)])
    means = [with_interval(comparison[f"mean_{figure}"][arm], None, digits) for arm in arms]
    return [*lines, ["mean", "", *means, ""]]


def gap_as_text(gap: dict[str, Any] | None, digits: int) -> str:
    if gap is None:
        return "–"
    interval = " to ".join(f"{end:+.{digits}f}" for end in gap["interval"] or ())
    return (f"{gap['difference']:+.{digits}f}" + (f" ({interval})" if interval else "")).replace("-", "−")


def _verdicts(comparison: dict[str, Any], figure: str) -> list[str]:
    """From the intervals as the table shows them."""
    title, digits = FIGURES[figure]
    sites_by_verdict: dict[str, list[str]] = {}
    for site, gaps in comparison["differences"][GAIN].items():
        if site in comparison["by_image"] or gaps[figure] is None:
            continue
        low, high = (round(end, digits) for end in gaps[figure]["interval"] or (0, 0))
        if low > 0:
            verdict = "is better than"
        elif high < 0:
            verdict = "is worse than"
        else:
            verdict = "cannot be told from"
        sites_by_verdict.setdefault(verdict, []).append(site)
    return [
        f"By {title.removesuffix(' (%)')}, the personal model {verdict} training alone at {', '.join(sites)}."
        for verdict, sites in sites_by_verdict.items()
    ]


def findings(comparison: dict[str, Any]) -> list[str]:
    """Where the model that a site gets beats its own, where it loses, and what is wrong with it."""
    by_image = comparison["by_image"]
    lines = [line for figure in FIGURES for line in _verdicts(comparison, figure)]
    if by_image:
        lines.append(f"No verdict is drawn at {', '.join(by_image)}. {unknown_patients(by_image)}")
    for site, scores in comparison["personal"].items():
        alone = Evaluation(overall=Scores(**scores), per_domain={site: Scores(**scores)})
        lines += [f"Warning, personal: {warning}" for warning in warnings_about(alone)]
    return lines + [
        f"Warning: a run behind these figures has {flaw}." for flaw in comparison["flaws"] if flaw != BY_IMAGE
    ]
