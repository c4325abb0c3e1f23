"""For notebooks: start a run, load one, and predict. Nothing here imports torch until it is needed."""

import json
import subprocess
import tempfile
import warnings
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedshift.common.config.request import CONFIG_FILE, gather, read_config
from fedshift.common.errors import RunError, UserError
from fedshift.common.record.predictions import Prediction
from fedshift.common.record.results import read_results

if TYPE_CHECKING:
    from fedshift.predict import Predictor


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
        return read_results(self.folder)

    @property
    def config(self) -> dict[str, Any]:
        return read_config(self.folder / CONFIG_FILE)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        path = self.folder / "metrics.jsonl"
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith(b"\n")]

    def predict(self, *paths: str | PathLike[str], **settings: Any) -> list[Prediction]:
        """The path, label and confidence of each image in these files, folders and manifests.

        `settings` say how to read files, as in `skip_unreadable=True`. A warning counts the files that are left out.
        """
        from fedshift.common.config.reading import FileSettings
        from fedshift.common.config.validation import validate

        if not paths:
            return []
        given = [Path(path).expanduser() for path in paths]
        predictions, _, remarks = self._predictor.predict_files(given, validate(FileSettings, settings))
        for remark in remarks:
            warnings.warn(remark, stacklevel=2)
        return predictions

    @cached_property
    def _predictor(self) -> "Predictor":
        from fedshift.predict import Predictor

        return Predictor(self.folder, self._device, self._site)


def load(folder: str | PathLike[str], device: str = "auto", site: str | None = None) -> Run:
    """`device` is where the run predicts: auto, cpu or cuda. `site` says whose weights, if each site keeps some."""
    return Run(folder, device, site)


def run(*, out: str | PathLike[str], resume: bool = False, quiet: bool = False, **settings: Any) -> Run:
    """Do what `fedshift run` does, in another process, and wait for it. Spell `local-epochs` as `local_epochs`."""
    from fedshift.launch.child import start_run, stop_run

    given = {key: fspath(v) if isinstance(v, PathLike) else v for key, v in settings.items() if v is not None}
    values, folder = gather(None, given, None, False).layers[-1], Path(out).expanduser().absolute()
    with tempfile.TemporaryDirectory(prefix="fedshift-") as scratch, Path(scratch, "errors").open("w+") as errors:
        with start_run(values, folder, resume, Path(scratch), stdout=subprocess.PIPE, stderr=errors) as process:
            try:
                for line in process.stdout or ():
                    if not quiet:
                        print(line, end="", flush=True)  # A notebook does not show a child's own output.
                process.wait()
            finally:
                stop_run(process)
        errors.seek(0)
        if process.returncode:
            raise (UserError if process.returncode == 2 else RunError)(errors.read().strip().removeprefix("Error: "))
    return Run(folder)
