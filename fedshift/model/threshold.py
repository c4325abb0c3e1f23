"""Setting a finished model's threshold for one class, for all sites and for each. See docs/guides/decisions.md."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedshift.common.errors import UserError, suggest
from fedshift.common.evaluation.by_group import Cases, positive_for
from fedshift.common.evaluation.calibration import Calibration
from fedshift.common.evaluation.count_records import save_counts
from fedshift.common.evaluation.operating_point import CONFIDENCE, threshold_for, too_few
from fedshift.common.names import match_domain
from fedshift.common.results.history import Event
from fedshift.common.results.results_file import history_of, write_results
from fedshift.common.storage.model_file import load_model, save_model
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.version import VERSION
from fedshift.model.evaluate import Scored
from fedshift.model.held_out import EvaluationSettings, held_out
from fedshift.model.predict import Predictor

_ROUNDING = 1e-6  # An image that lies at the threshold stays above it, however its batch is rounded.


@dataclass(frozen=True)
class Promise:
    sensitivity: float
    positive_class: str | None = None
    confidence: float = CONFIDENCE
    per_group: bool = False  # whether it is about a patient's pooled images, or about a single one


@dataclass
class _Setter:
    predictor: Predictor
    promise: Promise
    positive: int

    def scores(self, cases: Cases) -> np.ndarray:
        """One for each positive patient: that of the pooled images, or of one image that is drawn at random."""
        marked = replace(cases, calibration=Calibration(threshold=0, positive=self.positive))
        if self.promise.per_group:
            marked = marked.by_group(self.predictor.settings, self.predictor.classes)
        own = np.random.default_rng(0).permutation(np.flatnonzero(marked.labels == self.positive))
        return marked.probabilities[own[np.unique(marked.units[own], return_index=True)[1]], self.positive]

    def calibration(self, scores: np.ndarray) -> Calibration | None:
        found = threshold_for(scores, self.promise.sensitivity, self.promise.confidence)
        point = {"threshold": (found or 0) * (1 - _ROUNDING), "positive": self.positive}
        return None if found is None else (self.predictor.header.calibration or Calibration()).model_copy(update=point)

    def shortfall(self, scores: np.ndarray) -> str:
        name = self.predictor.classes[self.positive]
        return too_few(len(scores), name, self.promise.sensitivity, self.promise.confidence)


def set_threshold(
    run: Path, out: Path, promise: Promise, data: Path | None, given: EvaluationSettings, device: str, site: str | None
) -> tuple[Scored, list[str]]:
    """Write the model with its thresholds. Return its scores on the images that set them, and what was set."""
    if not (0 < promise.sensitivity <= 1 and 0 < promise.confidence < 1):
        raise UserError("The sensitivity and the confidence are shares between 0 and 1, such as 0.9.")
    folder = RunFolder(out.absolute())
    folder.require_unused()
    predictor = Predictor(run, device, site, any_site=site is None)
    setter = _Setter(predictor, promise, _positive(predictor, promise.positive_class))
    images = held_out(predictor, data, given, None)
    if site and data is None:
        images.rows = {name: rows for name, rows in images.rows.items() if match_domain(site, [name])} or images.rows
    shared = {name: images.cases(name, as_its_site=site is None, own_head=site is not None) for name in images.rows}
    scores = np.concatenate([setter.scores(cases) for cases in shared.values()])
    if (for_all := setter.calibration(scores)) is None:
        raise UserError(f"{setter.shortfall(scores)} Give more images with --data, or ask for less.")
    lines = [_describe(setter, site or "All sites together", for_all, scores)]
    cases = {name: replace(each, calibration=for_all) for name, each in shared.items()}
    heads = {}
    for name in list(cases) if site is None and len(cases) > 1 else ():
        own = images.cases(name, as_its_site=True)
        if (calibration := setter.calibration(scores := setter.scores(own))) is None:
            lines.append(
                f"{name}: no promise of its own. {setter.shortfall(scores)} It gets the shared model and threshold."
            )
            continue
        lines.append(_describe(setter, name, calibration, scores))
        cases[name] = replace(own, calibration=calibration)
        heads[name] = predictor.head_file
    by_site = dict.fromkeys(predictor.sites, for_all) | {name: each.calibration for name, each in cases.items()}
    predictor.calibration = for_all
    scored = Scored(images, cases)
    with folder.written_whole():
        _copy(predictor, folder, heads, site)
        _save(folder, scored, for_all, {} if site else by_site, promise, site)
    return scored, lines


def _positive(predictor: Predictor, asked: str | None) -> int:
    classes = predictor.classes
    if asked and (name := match_domain(asked, classes)):
        return classes.index(name)
    if asked:
        raise UserError(f"The model has no class '{asked}'. {suggest(asked, classes)}")
    if (positive := positive_for(predictor.calibration, predictor.settings, classes)) is None:
        raise UserError(f"Name the class to find with --positive-class. {suggest('', classes)}")
    return positive


def _describe(setter: _Setter, where: str, calibration: Calibration, scores: np.ndarray) -> str:
    name = setter.predictor.classes[setter.positive]
    return f"{where}: {name} from a probability of {calibration.threshold:.3f}, set on {len(scores)} patients with it."


def _copy(predictor: Predictor, folder: RunFolder, heads: dict[str, Path | None], site: str | None) -> None:
    """A site's head goes along only with a threshold that was set for it."""
    source = predictor.folder
    for file in filter(Path.exists, (source.config, source.frozen, source.summary, source.trained, source.listing)):
        shutil.copyfile(file, folder.path / file.name)
    if shared_head := (predictor.head_file if site else source.head if source.head.exists() else None):
        shutil.copyfile(shared_head, folder.head)
    if source.site_weights.exists() and site is None:
        shutil.copytree(source.site_weights, folder.site_weights)
    for name, head in heads.items():
        if head:
            folder.heads.mkdir(exist_ok=True)
            shutil.copyfile(head, folder.head_of(name))


def _save(
    folder: RunFolder,
    scored: Scored,
    for_all: Calibration,
    by_site: dict[str, Calibration],
    promise: Promise,
    site: str | None,
) -> None:
    predictor = scored.images.predictor
    weights, header = load_model(predictor.folder.model)
    changes: dict[str, object] = {"calibration": for_all, "site_calibrations": by_site}
    if site:  # The new folder is that site's model.
        weights |= {name: tensor for name, tensor in predictor.model.state_dict().items() if name in header.local}
        changes["local"] = ()
    save_model(folder.model, weights, header.model_copy(update=changes))
    save_counts(folder.counts, {name: cases.counts() for name, cases in scored.cases.items()})
    method = predictor.method.name
    event = Event(
        action="set a threshold", run=folder.path.name, method=method, versions=[VERSION], domains=[*scored.cases]
    )
    results = predictor.settings.model_dump(include={"scenario", "dataset", "preset", "backbone", "seed", "domains"})
    results |= {"status": "completed", "method": method, "classes": predictor.classes}
    results |= {"calibration": for_all.model_dump(), "evaluation": scored.evaluation.as_json()}
    results["site_heads"] = folder.sites_with_heads()
    results["promise"] = vars(promise) | {"positive_class": scored.positive_class}
    results["promise"]["thresholds"] = {name: each.threshold for name, each in by_site.items() if each != for_all}
    results["history"] = [each.model_dump() for each in (*history_of(predictor.folder.path), event)]
    write_results(folder.path, results)
