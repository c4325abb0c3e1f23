"""A copy of a finished run with only what may be handed on: no file names, no site's sums, and no counts of scores."""

import shutil
from pathlib import Path
from typing import Any

from fedshift.common.errors import UserError
from fedshift.common.plugins.references import file_of
from fedshift.common.results.results_file import RESULTS_FILE, read_results, write_results
from fedshift.common.storage.model_file import load_model, save_model
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.storage.tensor_files import save_tensors
from fedshift.model.predict import Predictor

_PRIVATE_SETTINGS = ("data", "init-from", "ray-address", "accept-code", "target-labels")
_PUBLIC_RESULTS = (
    *("status", "method", "scenario", "dataset", "preset", "seed", "domains", "classes", "target", "hold_out"),
    *("history", "privacy", "calibration", "evaluation", "evidence", "choice"),
)


def export_folder(run: Path, out: Path, site: str | None = None, with_summary: bool = False) -> list[str]:
    """Return the names of its files. Noisy sums always go along, since the model tells as much as they do."""
    predictor = Predictor(run, "cpu", site)
    source = predictor.folder
    folder = RunFolder(out.absolute())
    if with_summary and predictor.summary is None:
        raise UserError(f"{run} has no summary of its features.")
    table = {key: value for key, value in predictor.config.as_table().items() if key not in _PRIVATE_SETTINGS}
    weights, header = load_model(source.model)
    own = {name: tensor for name, tensor in predictor.model.state_dict().items() if name in header.local}
    of_one_site: dict[str, Any] = {
        "local": (),
        "site_calibrations": {},
        "calibration": header.calibration and predictor.calibration,
    }
    with folder.written_whole():
        for key in ("method", "backbone"):
            table[key] = _with_its_code(table[key], folder.path)
        folder.write_config(table)
        save_model(folder.model, weights | own, header.model_copy(update=of_one_site))
        if predictor.head_file:
            shutil.copyfile(predictor.head_file, folder.head)
        if source.frozen.exists():
            shutil.copyfile(source.frozen, folder.frozen)
        if (with_summary or predictor.settings.epsilon) and predictor.summary:
            save_tensors(folder.summary, predictor.summary)
        if (source.path / RESULTS_FILE).exists():
            results = read_results(source.path)
            public = {key: results[key] for key in _PUBLIC_RESULTS if key in results}
            if results.get("site_heads"):
                public |= _of_the_exported_model(results, with_a_head=predictor.head_file is not None)
            write_results(folder.path, public | {"backbone": table["backbone"]})
    return sorted(path.name for path in folder.path.glob("[!.]*"))


def _of_the_exported_model(results: dict[str, Any], with_a_head: bool) -> dict[str, Any]:
    """The run's own scores are with each site's head."""
    return {"site_heads": results["site_heads"]} if with_a_head else {"evaluation": results.get("shared_evaluation")}


def _with_its_code(reference: str, folder: Path) -> str:
    """A Python file goes along. Of a backbone's folder only the name stays, since the model holds all of it."""
    if file := file_of(reference):
        shutil.copyfile(file, folder / Path(file).name)
        return f"{Path(file).name}{reference.removeprefix(file)}"
    return f"./{Path(reference).name}" if Path(reference).is_absolute() else reference
