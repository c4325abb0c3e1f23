"""The tables of docs/results.md that follow from the adaptation benchmarks' records."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from scipy import stats

RECORDS = Path(__file__).resolve().parent.parent / "records"
METHODS = "fedridge-adapt", "fdac", "kd3a", "shot"
HARM = 2  # points of balanced accuracy

Lines = list[list[str]]


def record(name: str) -> dict[tuple[str, ...], Any]:
    """By set, target and whatever else its keys name."""
    found = json.loads((RECORDS / f"{name}.json").read_text(encoding="utf-8"))
    return {tuple(key.split("/")): value for key, value in found.items()}


def signed(number: float) -> str:
    return f"{number:+.1f}".replace("-", "−")


def whole_targets() -> Lines:
    """A cell has the delivered model's balanced accuracy. If that is the start, the adapted one's follows it."""
    runs = record("adaptation-suite")
    lines = [["Data", "Target", "Start", "`source-only`", *(f"`{method}`" for method in METHODS)]]
    for name, target in dict.fromkeys(key[:2] for key in runs):
        baseline = runs[name, target, "source-only"]
        cells = [f"{baseline[model]['balanced']:.1f}" for model in ("start", "delivered")]
        lines.append([name, target, *cells, *(_cell(runs[name, target, method]) for method in METHODS)])
    return lines


def _cell(run: dict[str, Any]) -> str:
    kept_back = "" if run["reason"] == "clusters" else f" [{run['adapted']['balanced']:.1f}]"
    return f"{run['delivered']['balanced']:.1f}{kept_back}"


def malignant() -> Lines:
    """Balanced accuracy, AUC, sensitivity and specificity at each ultrasound target."""
    rows = defaultdict[str, dict[str, str]](dict)
    for (name, target, method), run in record("adaptation-suite").items():
        if name == "Ultrasound":
            found = run["delivered"]
            benign, cancer = found["recalls"]
            rows[method][target] = f"{found['balanced']:.1f} / {found['auc']:.3f} / {cancer:.0f} / {benign:.0f}"
    return [["Method", *rows["fdac"]], *([f"`{method}`", *cells.values()] for method, cells in rows.items())]


def uneven() -> Lines:
    targets = defaultdict[str, list[dict[str, Any]]](list)
    for (name, _), forms in record("uneven-targets").items():
        targets[name] += [form for form in forms if form["kind"] != "whole"]
    targets["**All**"] = [form for forms in targets.values() for form in forms]
    lines = [["Data", "Targets", "Start", "Mean gain", "Least gain", "Harmed", "Harmed without falling back"]]
    for name, forms in targets.items():
        gains, unguarded = ([form[model] - form["start"] for form in forms] for model in ("delivered", "adapted"))
        harmed = [str(sum(gain < -HARM for gain in each)) for each in (gains, unguarded)]
        start = f"{fmean(form['start'] for form in forms):.1f}"
        lines.append([name, str(len(forms)), start, signed(fmean(gains)), signed(min(gains)), *harmed])
    return lines


def choices() -> Lines:
    gains = defaultdict[str, list[tuple[str, float]]](list)
    for (_, _, method), run in record("adaptation-suite").items():
        if run["reason"]:
            gains[f"`{method}`"].append((run["reason"], run["adapted"]["balanced"] - run["start"]["balanced"]))
    forms = [form for forms in record("uneven-targets").values() for form in forms if form["kind"] != "whole"]
    gains["`fedridge-adapt`, uneven targets"] = [(form["reason"], form["adapted"] - form["start"]) for form in forms]
    outcomes = [(kept, effect) for kept in ("Adapted", "Fell back") for effect in ("helped", "neither", "harmed")]
    lines = [["Runs", *(f"{kept}: {effect}" for kept, effect in outcomes)]]
    for name, runs in gains.items():
        counts = Counter(("Adapted" if reason == "clusters" else "Fell back", _effect(gain)) for reason, gain in runs)
        lines.append([name, *(str(counts[outcome]) for outcome in outcomes)])
    return lines


def _effect(gain: float) -> str:
    return "helped" if gain > HARM else "harmed" if gain < -HARM else "neither"


def losses() -> Lines:
    """Each seed's mean over the targets, paired by seed."""
    by_target = defaultdict[str, dict[str, list[list[float]]]](lambda: defaultdict(list))
    for (name, _, variant), seeds in record("fdac-losses").items():
        by_target[name][variant].append(seeds)
    others = {"no-augmentation": "Domain augmentation", "no-matching": "Semantic matching", "neither": "Both"}
    lines = [["Data", "`fdac`", *others.values()]]
    for name, variants in by_target.items():
        means = {variant: list(map(fmean, zip(*targets, strict=True))) for variant, targets in variants.items()}
        lines.append([name, f"{fmean(means['both']):.1f}", *(_gain(means["both"], means[other]) for other in others)])
    return lines


def _gain(ours: list[float], theirs: list[float]) -> str:
    low, high = stats.ttest_rel(ours, theirs).confidence_interval()
    return f"{signed(fmean(ours) - fmean(theirs))} ({signed(low)} to {signed(high)})"


TABLES = whole_targets, malignant, uneven, choices, losses
