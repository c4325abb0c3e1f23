"""A hash of the user's own code behind a run, by which an edit is noticed. It is the same wherever the code lies."""

import hashlib
import inspect
import site
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType


def source_hash(classes: Iterable[type], modules: Iterable[ModuleType]) -> str:
    """Of the modules, those of the classes, and all that they import from beside them. Empty if none is the user's."""
    classes = list(classes)
    defined_in = [sys.modules.get(each.__module__) for each in classes]
    files = _files_behind([*modules, *(module for module in defined_in if module)])
    sources = [file.read_bytes() for file in files if file.is_file()]
    sources += [source for each in classes if each.__module__ == "__main__" for source in _functions_of(each)]
    hashes = sorted({hashlib.sha256(source).digest() for source in sources})
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:12] if hashes else ""


def _functions_of(defined: type) -> Iterator[bytes]:
    """A script or a notebook holds much else, such as the call that resumes the run."""
    for function in filter(inspect.isfunction, vars(defined).values()):
        with suppress(OSError):  # The plain prompt keeps no source.
            yield inspect.getsource(function).encode()


def _files_behind(waiting: list[ModuleType]) -> set[Path]:
    found: set[Path] = set()
    while waiting:
        module = waiting.pop()
        if (file := _own_file(module)) and file not in found:
            found.add(file)
            waiting += [other for other in _imported_by(module) if _lie_together(module, other)]
    return found


def _own_file(module: ModuleType) -> Path | None:
    package = _package_of(module)
    if package in ("fedshift", "__main__") or package in sys.stdlib_module_names:
        return None
    file = vars(module).get("__file__")
    return Path(file) if file else None


def _imported_by(module: ModuleType) -> Iterator[ModuleType]:
    for value in list(vars(module).values()):
        if inspect.ismodule(value):
            yield value
        elif (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__ in sys.modules:
            yield sys.modules[value.__module__]


def _lie_together(module: ModuleType, other: ModuleType) -> bool:
    """In one package, or in one folder that is not that of all installed packages."""
    folder = _import_folder(module)
    is_shared = folder is not None and str(folder) in (*site.getsitepackages(), site.getusersitepackages())
    return _package_of(module) == _package_of(other) or (not is_shared and folder == _import_folder(other))


def _import_folder(module: ModuleType) -> Path | None:
    """The folder on the import path in which it was found."""
    file = _own_file(module)
    return file and file.parents[module.__name__.count(".") + (file.stem == "__init__")]


def _package_of(module: ModuleType) -> str:
    return module.__name__.partition(".")[0]
