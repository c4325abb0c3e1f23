"""The sections of one model, and of a comparison."""

from functools import reduce
from operator import add

from fedshift.common.evaluation.metrics import differences
from fedshift.common.evaluation.verdict import CAPTION, operating_table, scores_table, warnings_about, with_interval
from fedshift.common.results.comparison import Gap, Gaps
from fedshift.common.results.results_file import BY_IMAGE, flaws
from fedshift.common.results.scores import RATES, Evaluation, Scores
from fedshift.common.scenarios.base import apart
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.text import counted, some
from fedshift.report import comparison as compared
from fedshift.report.groups import OVERALL, Record, sites_of
from fedshift.report.page import panels
from fedshift.report.page.card import model_card
from fedshift.report.page.parts import Cells, Panel, Section
from fedshift.report.site_tables import NAMES
from fedshift.report.subjects import StoredComparison, stored_counts

_NO_COUNTS = "There are no ROC or reliability curves, because the folder holds no counts."


def of_model(record: Record, title: str, figure: str = "balanced_accuracy") -> Section:
    leading = [_by_site(record), _gain_from_heads(record, figure)]
    return Section(title, _finding(record, figure), [*leading, *details(record)], missing_from(record))


def _finding(record: Record, figure: str) -> str:
    results = record.results
    if not record.scores:
        if (accuracy := record.figure("accuracy")) is not None:
            return f"{results.method} reaches an accuracy of {accuracy:.1f}%."
        adapted = f"has been adapted to {record.variant}, but " if record.variant else ""
        return f"This model {adapted}has not been scored on labelled images, so its accuracy is not known."
    where, main = list(record.scores.items())[-1]
    if found := _at_the_threshold(record, main):
        return f"{found} on {counted(main.images, 'image')} of {where}."
    interval = main.interval(figure)
    sentence = f"{results.method} reaches {getattr(main, figure):.1f}% {NAMES[figure]}"
    sentence += f" (95% interval {interval[0]:.1f} to {interval[1]:.1f})" if interval else ""
    sentence += f" and an AUC of {with_interval(main.auc, None, 3)}" if main.auc is not None else ""
    sentence += f" on {counted(main.images, 'image')} of {where}"
    if sites := {site: getattr(each, figure) for site, each in record.scores.items() if site != where}:
        worst = min(sites, key=sites.__getitem__)
        sentence += f"; it is weakest at {worst}, with {sites[worst]:.1f}%"
    return f"{sentence}."


def _at_the_threshold(record: Record, scores: Scores) -> str | None:
    """A threshold gives up accuracy on purpose, so the finding is what it buys."""
    calibration = getattr(record.results, "calibration", None) or {}
    if calibration.get("threshold") is None:
        return None
    name = record.results.classes[calibration["positive"]]
    found, cleared = (
        with_interval(getattr(scores, rate)[name], scores.class_interval(rate, name), 1) for rate in RATES
    )
    return f"For {name}, the threshold has a sensitivity (%) of {found} and a specificity of {cleared}"


def _tables(record: Record, evaluation: Evaluation, cases: str) -> list[Cells]:
    """With more than two classes, the first table has no specificity for the one that matters."""
    tables = [scores_table(evaluation, cases)]
    if (positive := panels.positive_of(record)) is not None and len(record.results.classes) > 2:
        tables.append(operating_table(evaluation, record.results.classes[positive], None, cases))
    return tables


def _by_site(record: Record) -> Panel:
    results = record.results
    if (evaluation := results.evaluation) is None:
        lines = [line.strip() for line in results.evidence.describe()] if results.evidence else []
        facts = {
            "Evidence": lines[1:],
            "Delivered": results.choice.describe(record.run.folder) if results.choice else [],
        }
        panel = Panel("Without labels", "".join(lines[:1]), facts={name: each for name, each in facts.items() if each})
        panel.warnings = results.evidence.warnings if results.evidence else []
        return panel
    caption = CAPTION + (" A site with a head of its own is scored with it." if results.site_heads else "")
    warnings = warnings_about(evaluation)
    warnings += [f"{site} was not scored: {reason}" for site, reason in evaluation.unscored_sites.items()]
    warnings += [f"This run has {flaw}." for flaw in flaws([results]) if flaw != BY_IMAGE]
    return Panel("Scores by site", caption, _tables(record, evaluation, "images"), warnings=warnings)


def _gain_from_heads(record: Record, figure: str) -> Panel:
    folder = RunFolder(record.run.folder)
    own = stored_counts(folder.counts)
    shared = stored_counts(folder.shared_counts)
    pairs = {site: (own[site], shared[site]) for site in own if site in shared}
    caption = "Each site's own head minus the shared model, on the same images"
    by_site = {site: differences(*pair) for site, pair in pairs.items()}
    if len(pairs) > 1:
        together = [reduce(add, counts) for counts in zip(*pairs.values(), strict=True)]
        by_site[apart(OVERALL, list(pairs))] = differences(*together)
    caption += ", with 95% intervals." if pairs else ". Masked counts allow no intervals."
    return panels.gains("Gain from a site's own head", caption, by_site or _unpaired_gains(record), (figure, "auc"))


def _unpaired_gains(record: Record) -> dict[str, Gaps]:
    if (shared := record.results.shared_evaluation) is None:
        return {}
    gains: dict[str, Gaps] = {}
    for site, theirs in sites_of(shared).items():
        for figure in NAMES if site in record.scores else ():
            ours, other = getattr(record.scores[site], figure), getattr(theirs, figure)
            if ours is not None and other is not None:
                gains.setdefault(site, {})[figure] = Gap(difference=ours - other, interval=None)
    return gains


def details(record: Record, whose: str = "") -> list[Panel]:
    """The curves, confusion matrices, scores by patient and model card."""
    if (evaluation := record.results.evaluation) is None:
        return [model_card(record, {}, [])]
    sites = sites_of(evaluation)
    counts = stored_counts(RunFolder(record.run.folder).counts)
    by_patient = Panel("Scores by patient", f"{whose} A patient's probabilities are the mean over their images.")
    if evaluation.by_group and evaluation.by_group.overall.images < evaluation.overall.images:
        by_patient.caption += " Their label is the positive class if any image has it, or else the most frequent."
        by_patient.tables = _tables(record, evaluation.by_group, "patients")
    card = model_card(record, sites, evaluation.by_image)
    card.caption = whose
    curves = panels.curves(record, counts, evaluation.per_domain | sites, whose)
    return [curves, panels.confusion(sites | record.scores, whose), by_patient, card]


def missing_from(record: Record) -> list[str]:
    if record.results.evaluation is None or stored_counts(RunFolder(record.run.folder).counts):
        return []
    if record.results.privacy.get("secure_aggregation"):
        return ["There are no ROC or reliability curves, because the sites' counts were masked."]
    return [_NO_COUNTS]


def of_comparison(comparison: StoredComparison) -> Section:
    found = comparison.found
    personal = comparison.scores("personal")
    figures = ("balanced_accuracy", "auc")
    tables = [compared.comparison_table(found, figure) for figure in figures]
    notes = compared.findings(found)
    warnings = [line for line in notes if not line.startswith("By ")]
    gaps = {
        site: {figure: Gap(**gap) if gap else None for figure, gap in each.items()}
        for site, each in found["differences"][compared.GAIN].items()
    }
    verdicts = " ".join(["Personal minus alone, with 95% intervals.", *(n for n in notes if n not in warnings)])
    by_site = [scores_table(Evaluation(overall=each, per_domain={site: each})) for site, each in personal.items()]
    counts = comparison.counts()
    split = (
        f"Each site's groups are dealt into {found['folds']} folds, of which {found['folds_done']} were scored, "
        "each by models that were trained on the others."
    )
    shown = [
        Panel("Scores by site", compared.CAPTION, tables, warnings=warnings),
        panels.gains("Each site's gain", verdicts, gaps, figures, table=False),
        Panel("The personal models", CAPTION, [[by_site[0][0], *(lines[1] for lines in by_site)]]),
        panels.curves(comparison.first, counts, personal, "The personal models."),
        panels.confusion(personal, "The personal models."),
        model_card(comparison.first, personal, found["by_image"], split),
    ]
    return Section(comparison.title, _gain_in_a_sentence(comparison, gaps), shown, [] if counts else [_NO_COUNTS])


def _gain_in_a_sentence(comparison: StoredComparison, gaps: dict[str, Gaps]) -> str:
    means = comparison.found["mean_balanced_accuracy"]
    judged = {
        site: each["balanced_accuracy"] for site, each in gaps.items() if site not in comparison.found["by_image"]
    }
    ends = {site: [round(end, 1) for end in gap.interval] for site, gap in judged.items() if gap and gap.interval}
    better = [site for site, (low, _) in ends.items() if low > 0]
    worse = [site for site, (_, high) in ends.items() if high < 0]
    clear = [f"a clear {what} at {some(sites)}" for what, sites in (("gain", better), ("loss", worse)) if sites]
    verdict = f"that is {' and '.join(clear)}" if clear else "by that figure, no site's gain is beyond chance"
    return (
        f"With federation the {len(gaps)} sites average {means['personal']:.1f}% balanced accuracy, against "
        f"{means['alone']:.1f}% alone; {verdict if ends else 'without known patients there is no verdict'}."
    )
