"""For notebooks: start a run, load one, and use its model. Nothing here imports torch until it is needed."""

import io
import json
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedshift.common.config.request import gather, read_run_config
from fedshift.common.errors import UserError
from fedshift.common.results.predictions import Prediction
from fedshift.common.results.results_file import read_results
from fedshift.common.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from fedshift.common.config.reading import FileSettings
    from fedshift.model.export.whole_model import WholeModel
    from fedshift.model.predict import Predictor

Data = str | PathLike[str] | Mapping[str, Any]


class Run:
    """A run folder. Each property reads its file afresh, so it can follow a run that is under way."""

    def __init__(self, folder: str | PathLike[str], device: str = "auto", site: str | None = None) -> None:
        self._device, self._site = device, site
        self.folder = Path(folder).expanduser().absolute()
        read_results(self.folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def results(self) -> dict[str, Any]:
        """What results.json holds."""
        return read_results(self.folder)

    @property
    def config(self) -> dict[str, Any]:
        """Every setting of the run."""
        return read_run_config(self.folder)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each finished round."""
        return RunFolder(self.folder).read_metrics()

    def predict(self, *paths: Any, **settings: Any) -> list[Prediction]:
        """The path, label and confidence of each image in these files, folders and manifests.

        PIL images, arrays, and batches or lists of them work too. Their place among those given stands for a path.
        `settings` say how to read files, as in `skip_unreadable=True`. A warning counts the files that are left out.
        """
        if not (given := list(_one_by_one(paths))):
            return []
        with tempfile.TemporaryDirectory(prefix="fedshift-") as scratch:
            files = [_as_file(each, Path(scratch, str(place))) for place, each in enumerate(given)]
            predictions, _, remarks, _ = self._predictor.predict_files(files, _file_settings(settings))
        _warn(remarks)
        return [p._replace(path=Path(p.path.name)) if p.path.parent == Path(scratch) else p for p in predictions]

    def model(self) -> "WholeModel":
        """A `torch.nn.Module` on the CPU, from images to logits. It has `classes`, and `preprocess(image)`."""
        from fedshift.model.export.whole_model import WholeModel

        return WholeModel(self._predictor)

    def evaluate(
        self, data: Data | None = None, split: str | None = None, task: int | None = None, **settings: Any
    ) -> dict[str, Any]:
        """The scores on labelled images, by default the run's own test images, as `evaluate --json` prints them."""
        from fedshift.common.config.validation import validate
        from fedshift.common.evaluation.verdict import warnings_about
        from fedshift.model.evaluate import score
        from fedshift.model.held_out import EvaluationSettings

        given = validate(EvaluationSettings, settings)
        path = None if data is None else _path_of(data, settings)
        scored = score(self.folder, path, given, self._device, self._site, split, task)
        _warn([*scored.remarks[1:], *warnings_about(scored.evaluation)])
        return scored.evaluation.as_json()

    def adapt(self, data: Any, *, out: str | PathLike[str], labelled: bool = False, **settings: Any) -> "Run":
        """Do what `fedshift adapt` does. `data` is a path, or one site's images in memory."""
        from fedshift.model.adapt import adapt
        from fedshift.model.new_site_head import fit_new_site

        values = {"device": self._device} | _values(settings)
        if not isinstance(data, str | PathLike):
            data = data if isinstance(data, Mapping) else {"new site": data}
            values.setdefault("target", ", ".join(map(str, data)))
        if labelled:
            _warn(fit_new_site(self.folder, _path_of(data, settings), _path_of(out), values, self._site)[1:])
            return Run(out, self._device)
        adapted = adapt(self.folder, _path_of(data, settings), _path_of(out), values, self._site)
        _warn([*adapted.remarks, *adapted.evidence.warnings])
        return Run(out, self._device)

    @cached_property
    def _predictor(self) -> "Predictor":
        from fedshift.model.predict import Predictor

        return Predictor(self.folder, self._device, self._site)


def load(folder: str | PathLike[str], device: str = "auto", site: str | None = None) -> Run:
    """Open a run folder.

    `device` is where the run predicts: auto, cpu or cuda. `site` says whose own head, or own weights.
    """
    return Run(folder, device, site)


def run(*, out: str | PathLike[str], resume: bool = False, quiet: bool = False, **settings: Any) -> Run:
    """Do what `fedshift run` does, and wait for it. Spell `local-epochs` as `local_epochs`.

    `data` may be a dict of datasets or arrays, by site. `method` may be a class, which then runs in this process.
    """
    from fedshift.launch.launcher import Launcher

    values = _values(settings)
    folder = _path_of(out)
    is_a_class = isinstance(settings.get("method"), type)  # Another process might not find it.
    if is_a_class and values.setdefault("engine", "inline") != "inline":
        raise UserError(
            "A class runs in this process, with engine='inline'. For another engine, give it as 'my_file.py:MyMethod'."
        )
    with Launcher() as launcher:
        output = io.StringIO() if quiet else sys.stdout  # A notebook does not show a child's own output.
        launcher.launch(gather(None, values, folder, resume), output, apart=not is_a_class)
    return Run(folder)


def compare(
    *, data: Data, out: str | PathLike[str], folds: int = 5, quiet: bool = False, **settings: Any
) -> dict[str, Any]:
    """Do what `fedshift compare` does, and return what comparison.json holds."""
    from fedshift.experiments.compare import COMPARISON_FILE, Comparison, simulating

    values = _values(settings | {"data": data})
    folder = _path_of(out)
    say = (lambda line: None) if quiet else print
    with simulating(values) as (simulated, carry_out):
        Comparison(simulated, folder, folds, carry_out, say).run()
    return json.loads((folder / COMPARISON_FILE).read_bytes())


def _values(settings: dict[str, Any]) -> dict[str, Any]:
    """Objects become what a config file can hold."""
    given = {key: value for key, value in settings.items() if value is not None}
    if "data" in given and not isinstance(given["data"], str):
        if isinstance(given["data"], Mapping) and not given.keys() & {"init_from", "domains"}:
            given["domains"] = list(map(str, given["data"]))  # They arrive in the dict's order.
        given["data"] = _path_of(given["data"], given)
    if isinstance(given.get("init_from"), Run):
        given["init_from"] = given["init_from"].folder
    if not isinstance(given.get("method", ""), str | PathLike):
        from fedshift.strategies import reference_to

        given["method"] = reference_to(given["method"])
    plain = {key: fspath(value) if isinstance(value, PathLike) else value for key, value in given.items()}
    return gather(None, plain, None, False).layers[-1]


def _path_of(data: object, settings: Mapping[str, Any] | None = None) -> Path:
    if isinstance(data, str | PathLike):
        return Path(data).expanduser().absolute()
    if not isinstance(data, Mapping):
        raise UserError(f"Give a path, or a dict of each site's images, and not a {type(data).__name__}.")
    from fedshift.datasets.reading.objects import manifest_of

    named = {key: value for key, value in (settings or {}).items() if key.endswith("_column") or key == "group_by"}
    return manifest_of(data, _file_settings(named))


def _one_by_one(given: Iterable[Any]) -> Iterator[Any]:
    """A batch is a list, an array of four axes, or one of three that has no axis of channels."""
    for each in given:
        shape = tuple(getattr(each, "shape", ()))
        is_grey_batch = len(shape) == 3 and not {shape[0], shape[2]} & {1, 3, 4}
        if isinstance(each, list | tuple) or len(shape) == 4 or is_grey_batch:
            yield from each
        else:
            yield each


def _as_file(image: Any, spare: Path) -> Path:
    from fedshift.datasets.reading.objects import as_png

    if isinstance(image, str | PathLike):
        return Path(image).expanduser()
    try:
        spare.write_bytes(as_png(image))
    except UserError as error:
        raise UserError(f"At image {spare.name}: {error}") from None
    return spare


def _file_settings(settings: dict[str, Any]) -> "FileSettings":
    from fedshift.common.config.reading import FileSettings
    from fedshift.common.config.validation import validate

    return validate(FileSettings, settings)


def _warn(remarks: Iterable[str]) -> None:
    for remark in remarks:
        warnings.warn(remark, stacklevel=3)
