"""What the user asked for, before presets and validation. Nothing here imports torch."""

import json
import re
import shlex
import sys
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedshift.common.errors import UserError
from fedshift.common.plugins.references import file_of
from fedshift.common.storage import formats
from fedshift.common.storage.files import partial_of, read_toml
from fedshift.common.text import shown

CONFIG_FILE = "config.toml"
WRITTEN_BY = formats.RUN_CONFIG.writer_key
LOCK_FILE = ".lock"
LEFTOVERS = {LOCK_FILE, partial_of(Path(CONFIG_FILE)).name}  # all that a run leaves if it is killed as it begins


@dataclass(frozen=True)
class Request:
    layers: list[dict[str, Any]]  # Later ones override earlier ones. On resume, the first is the run's own.
    out: Path | None = None
    resume: bool = False

    def get(self, key: str) -> Any:
        return next((layer[key] for layer in reversed(self.layers) if key in layer), None)

    def chosen_in(self, key: str) -> int:
        """The place of the last layer that has the key, or −1."""
        return max((place for place, layer in enumerate(self.layers) if key in layer), default=-1)

    def to_json(self) -> str:
        return json.dumps(vars(self), default=str)

    @classmethod
    def from_json(cls, text: str) -> "Request":
        fields = json.loads(text)
        return cls(fields["layers"], fields["out"] and Path(fields["out"]), fields["resume"])


def gather(
    config: Path | None, values: Mapping[str, Any], out: Path | None, resume: bool, app_folder: Path | None = None
) -> Request:
    """Layer a resumed run's settings, a config file and single values. Method files may lie in `app_folder`."""
    out = out and out.expanduser().absolute()
    layers = [] if config is None else [read_config(config.expanduser().absolute())]
    if resume:
        if out is None and config is not None and config.name == CONFIG_FILE:
            out = config.expanduser().absolute().parent
        if out is None:
            raise UserError("--resume needs --out, the folder of the run to continue.")
        if (out / CONFIG_FILE).is_file():
            layers.insert(0, read_run_config(out))
        else:
            layers = [*_as_begun(out), *layers]
            resume = False
    return Request([*layers, normalise(values, Path.cwd(), app_folder)], out, resume)


def _as_begun(out: Path) -> list[dict[str, Any]]:
    """A run that was killed before its config was in place starts anew, with as much of its settings as was written."""
    left = {path.name for path in out.glob("*")}
    if not left or left - LEFTOVERS:
        raise UserError(f"There is no run to resume in {out}: it has no {CONFIG_FILE}.")
    with suppress(UserError):
        if "options" in (written := read_config(partial_of(out / CONFIG_FILE))):  # That table comes last.
            return [written]
    print(f"Warning: the run in {out} had not begun, so it starts with the settings given now.", file=sys.stderr)
    return []


def read_config(path: Path) -> dict[str, Any]:
    """A file of settings that the user names."""
    if not (values := read_toml(path, formats.CONFIG)):
        raise UserError(f"{path} has no settings in it.")
    return normalise(values, path.parent)


def read_run_config(folder: Path) -> dict[str, Any]:
    """Every setting of the run in that folder."""
    return normalise({WRITTEN_BY: ""} | read_toml(folder / CONFIG_FILE, formats.RUN_CONFIG), folder)


def is_stored(layer: Mapping[str, Any]) -> bool:
    """Whether a run wrote these settings, rather than a person."""
    return WRITTEN_BY in layer


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUE pairs. Values stay text for the settings to convert, unless they are TOML lists or strings."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise UserError(f"'{assignment}' is not of the form KEY=VALUE.")
        try:
            values[key] = tomllib.loads(f"v = {value}")["v"] if value.startswith(("[", '"', "'")) else value
        except tomllib.TOMLDecodeError as error:
            raise UserError(f"Cannot read the value in '{assignment}': {error}") from error
    return values


def from_run_config(run_config: Mapping[str, Any], app_folder: Path) -> Request:
    """The request behind `flwr run`, where an empty string leaves a key unset."""
    values = {key: value for key, value in run_config.items() if value != ""}
    config, out, resume = (values.pop(key, None) for key in ("config", "out", "resume"))
    try:
        assignments = shlex.split(re.sub(r"[,;]\s*(?=[\w-]+=)", " ", str(values.pop("set", ""))))
    except ValueError as error:
        raise UserError(f"Cannot read the run config's 'set': {error}.") from error
    values |= parse_assignments(assignments)
    if config and (app_folder / str(config)).is_file():
        config = app_folder / str(config)
    file, folder = (Path(str(path)) if path else None for path in (config, out))
    request = gather(file, values, folder, resume in (True, "true"), app_folder)
    if request.get("engine") in (None, "processes"):  # Flower's own simulation is on Ray.
        request.layers[-1]["engine"] = "ray"
    return request


def normalise(values: Mapping[str, Any], base: Path, app_folder: Path | None = None) -> dict[str, Any]:
    """Spell keys with dashes and make paths absolute, so that they mean the same in every process."""
    layer = {key.replace("_", "-"): value for key, value in values.items()}
    for key in ("method", "dataset", "data", "preset", "backbone", "init-from", "target-labels"):
        if key in layer and not (isinstance(layer[key], str) and layer[key]):
            raise UserError(f"'{key}' must be a name or a path, not {layer[key]!r}.")
    if not isinstance(layer.get("options", {}), dict):
        raise UserError("'options' must be a table of the method's own settings.")

    def absolute(path: str, folder: Path = base) -> Path:
        return (folder / Path(path).expanduser()).resolve()

    for key in layer.keys() & {"data", "init-from", "target-labels"}:
        layer[key] = str(absolute(layer[key]))
    backbone = layer.get("backbone")
    if backbone and not file_of(backbone):
        is_a_folder = backbone.startswith((".", "~", "/")) or (absolute(backbone) / "config.json").is_file()
        if is_a_folder:
            layer["backbone"] = str(absolute(backbone))
    for key in ("method", "backbone"):
        if file := file_of(layer.get(key, "")):
            folder = app_folder if app_folder and absolute(file, app_folder).is_file() else base
            layer[key] = f"{absolute(file, folder)}{layer[key].removeprefix(file)}"
    for key, value in layer.items():
        if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
            raise UserError(f"The {key} '{shown(value)}' is not UTF-8, so a run cannot store it. Rename it.")
    return layer
