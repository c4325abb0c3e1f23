"""The model card: what a reader must know before relying on a model."""

from collections import Counter
from collections.abc import Mapping

from fedshift.common.results.scores import Scores
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.text import counted, some
from fedshift.common.version import VERSION
from fedshift.datasets.reading.listing import StoredListing
from fedshift.report.groups import Record, short_name
from fedshift.report.model_record import ModelRecord, describe_event
from fedshift.report.page.parts import Panel

_FITS = {"stretch": "stretched to", "pad": "padded to", "crop": "cropped to"}
_FEW_PATIENTS = 30


def model_card(record: Record, scores: Mapping[str, Scores], by_image: list[str], split: str = "") -> Panel:
    """`scores` are those that the page shows, by site. `by_image` names the sites whose patients are not known."""
    facts = {
        "Model": _model(record),
        "Data": _data(record),
        "Patients and split": [split or _split(record), *_patients(scores, by_image)],
        "Preprocessing": _preprocessing(record),
        "Threshold": _threshold(record),
        "Privacy": _privacy(record),
        "History": [describe_event(event) for event in ModelRecord.of(record.run.folder).history],
        "Versions": _versions(record),
        "Limits": _limits(record, scores, by_image),
    }
    return Panel("Model card", facts={name: lines for name, lines in facts.items() if lines})


def _model(record: Record) -> list[str]:
    results = record.results
    lines = [f"{results.method} on the backbone {record.config['backbone']}, with seed {results.seed}."]
    if results.site_heads:
        lines.append(f"These sites have a head of their own: {some(results.site_heads, 12)}.")
    return lines


def _is_private(record: Record) -> bool:
    return bool(record.config.get("epsilon") or record.results.privacy.get("secure_aggregation"))


def _data(record: Record) -> list[str]:
    results = record.results
    lines = [f"{short_name(record.benchmark[1])}: {', '.join(results.domains)}."]
    if results.classes:
        lines.append(f"Classes: {some(results.classes, 20)}.")
    listing = None if _is_private(record) else StoredListing.read(RunFolder(record.run.folder).listing)
    rows = [row for row in (listing.rows if listing else ()) if row.pixels]
    for domain, images in Counter(row.domain for row in rows).items():
        labels = Counter(row.label for row in rows if row.domain == domain and row.label)
        by_class = [f"{count:,} {label}" for label, count in labels.most_common()]
        lines.append(f"{domain}: {counted(images, 'image')}" + (f" ({some(by_class, 12)})." if by_class else "."))
    return lines


def _split(record: Record) -> str:
    config = record.config
    if record.variant and not record.results.hold_out:
        return f"The model is adapted to {record.variant}."
    if getattr(record.results, "promise", None):
        return "The scores are of the images that set the threshold."
    if config.get("folds"):
        return f"Fold {config['fold']} of {config['folds']} is scored, and the others are trained on."
    if record.results.scored_on == "validation":
        return "The scores are of validation images, which are held out of the training images."
    return (
        "A site's own test split is scored where it has one. Otherwise "
        f"{config.get('test-fraction', 0.2):.0%} is held out, with split-seed {config.get('split-seed', 0)}."
    )


def _patients(scores: Mapping[str, Scores], by_image: list[str]) -> list[str]:
    lines = []
    for site, each in scores.items():
        whose = ", whose patients are not known" if site in by_image else f" in {counted(each.groups, 'group')}"
        lines.append(f"{site}: {counted(each.images, 'scored image')}{whose}.")
    meaning = "A group is a patient where patients are named, and otherwise an image with its copies."
    return [*lines, meaning] if lines else []


def _preprocessing(record: Record) -> list[str]:
    config = record.config
    fit = _FITS[config.get("fit", "stretch")]
    augment = config.get("augment", "none")
    return [
        f"Each image is read as RGB and {fit} a square. The model sees {config['image-size']} pixels a side.",
        "Training images are not augmented." if augment == "none" else f"Training images are augmented: {augment}.",
    ]


def _threshold(record: Record) -> list[str]:
    calibration = getattr(record.results, "calibration", None) or {}
    if calibration.get("threshold") is None:
        fitted = "are calibrated on held-out images" if calibration else "were not calibrated on held-out images"
        return [f"None: an image gets its most probable class. The probabilities {fitted}."]
    name = record.results.classes[calibration["positive"]]
    lines = [f"An image is labelled {name} from a probability of {calibration['threshold']:.3f}."]
    if promise := getattr(record.results, "promise", None):
        lines += [f"{site} has its own: {value:.3f}." for site, value in promise["thresholds"].items()]
        cases = "patients" if promise["per_group"] else "images"
        lines.append(
            f"It is set to find {100 * promise['sensitivity']:g}% of the {cases} "
            f"with {name}, with {100 * promise['confidence']:g}% confidence. "
            "A site without its own threshold has that promise only together with the others."
        )
    return lines


def _privacy(record: Record) -> list[str]:
    trained = [event.privacy for event in record.results.history if event.action == "trained"]
    privacy = record.results.privacy or (trained[-1] if trained else {})
    is_deployed = record.config.get("engine") == "deployment"
    lines = ["The images stayed at their sites." if is_deployed else "A simulation: one machine read all the images."]
    lines.append(f"Secure aggregation was {'on' if privacy.get('secure_aggregation') else 'off'}.")
    if privacy.get("epsilon"):
        lines.append(f"ε = {privacy['epsilon']:g} and δ = {privacy['delta']:g} for each {privacy['unit']}.")
    else:
        lines.append("There is no differential privacy, so the model may reveal what it was trained on.")
    return [*lines, *privacy.get("statement", ())]


def _versions(record: Record) -> list[str]:
    versions = sorted({version for event in record.results.history for version in event.versions})
    made = (
        f"Made with fedshift {', '.join(versions)}." if versions else "The run does not name its version of fedshift."
    )
    return [f"{made} Reported with fedshift {VERSION}."]


def _limits(record: Record, scores: Mapping[str, Scores], by_image: list[str]) -> list[str]:
    lines = ["The scores hold for images like these. Another site, scanner or population needs its own test."]
    if few := [site for site, each in scores.items() if each.groups < _FEW_PATIENTS]:
        lines.append(f"Fewer than {_FEW_PATIENTS} groups were scored at {some(few)}, so little is known there.")
    if by_image:
        lines.append(f"At {some(by_image)}, one patient may have images in both the training and the test split.")
    if getattr(record.results, "promise", None):
        lines.append("The images that set a threshold are no independent test of it.")
    return [*lines, "The model gives one of its classes to any image, even to one that shows none of them."]
