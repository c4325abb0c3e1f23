"""The tables of a comparison, from comparison.json."""

from typing import Any

from fedshift.common.evaluation.verdict import unknown_patients, warnings_about, with_interval
from fedshift.common.results.results_file import BY_IMAGE
from fedshift.common.results.scores import Evaluation, Scores

FIGURES = {"auc": ("AUC", 3), "balanced_accuracy": ("balanced accuracy (%)", 1)}
ARMS = ("alone", "federated", "pooled", "unseen")
CAPTION = (
    "alone: the site's own model. federated: all sites together. pooled: as if they could share their images. "
    "unseen: the other sites' model. Brackets hold 95% intervals."
)


def comparison_table(comparison: dict[str, Any], figure: str) -> list[list[str]]:
    title, digits = FIGURES[figure]
    arms = [arm for arm in ARMS if comparison[arm]]
    lines = [[f"{title}, by image" if comparison.get("by_image") else title, "images", *arms, "federated − alone"]]
    for site, federated in comparison["federated"].items():
        scores = [comparison[arm][site] for arm in arms]
        cells = [with_interval(each[figure], each["intervals"][figure], digits) for each in scores]
        gap = comparison["differences"]["federated - alone"][site][figure]
        lines.append([site, str(federated["images"]), *cells, _gap(gap, digits)])
    if figure == "auc":
        lines.append(["mean", "", *(with_interval(comparison["mean_auc"][arm], None, digits) for arm in arms), ""])
    return lines


def _gap(gap: dict[str, Any] | None, digits: int) -> str:
    if gap is None:
        return "–"
    interval = " to ".join(f"{end:+.{digits}f}" for end in gap["interval"] or ())
    return (f"{gap['difference']:+.{digits}f}" + (f" ({interval})" if interval else "")).replace("-", "−")


def findings(comparison: dict[str, Any]) -> list[str]:
    """Where federating helps by AUC, where it harms, and what is wrong with the federated model."""
    verdicts: dict[str, list[str]] = {}
    by_image = comparison.get("by_image", [])
    for site, gaps in comparison["differences"]["federated - alone"].items():
        if site in by_image:
            continue
        low, high = (gaps["auc"] or {}).get("interval") or (0, 0)
        if low > 0:
            verdict = "is better than"
        elif high < 0:
            verdict = "is worse than"
        else:
            verdict = "cannot be told from"
        verdicts.setdefault(verdict, []).append(site)
    lines = [
        f"By AUC, federating {verdict} training alone at {', '.join(sites)}." for verdict, sites in verdicts.items()
    ]
    if by_image:
        lines.append(f"No verdict is drawn at {', '.join(by_image)}. {unknown_patients(by_image)}")
    for site, scores in comparison["federated"].items():
        alone = Evaluation(overall=Scores(**scores), per_domain={site: Scores(**scores)})
        lines += [f"Warning, federated: {warning}" for warning in warnings_about(alone)]
    return lines + [
        f"Warning: a run behind these figures has {flaw}." for flaw in comparison["flaws"] if flaw != BY_IMAGE
    ]
