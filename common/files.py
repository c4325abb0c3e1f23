"""Reading and writing files. A crash leaves either the old file or folder, or the new one."""

import hashlib
import os
import shutil
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedshift.common.errors import UserError


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_writable(path: Path, flag: str) -> None:
    """Called before the work whose result goes to `path`."""
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise UserError(f"Cannot write {path}: {flag} needs the name of a file in a folder that exists.")


def read_toml(path: Path, version: int, advice: Mapping[type[OSError], str] | None = None) -> dict[str, Any]:
    """A file that users edit, without its `format-version`. `advice` says what to do if it cannot be opened."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}. {(advice or {}).get(type(error), '')}".strip()
        ) from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from error
    if (found := values.pop("format-version", version)) != version:
        raise UserError(f"{path} has format-version {found!r}; this fedshift reads {version}. Upgrade it.")
    return values


def files_key(paths: Iterable[str]) -> str:
    """A cache key that changes with any of the files. The change time shows an edit that kept size and date."""
    key = hashlib.sha256()
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116
            key.update(ascii((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
        except (OSError, ValueError):  # Whoever reads the file will name it.
            key.update(ascii(path).encode())
    return key.hexdigest()[:32]


def cache_root() -> Path:
    if chosen := os.environ.get("FEDSHIFT_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedshift"


def cached_folder(kind: str, key: str, fill: Callable[[Path], None]) -> Path:
    """Return a folder in the cache, which `fill` writes once however many processes ask at the same time."""
    folder = cache_root() / kind / key
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write the cache: {error}. Set FEDSHIFT_CACHE to a writable folder.") from error
    with FileLock(folder.with_name(f"{key}.lock")):
        if not folder.is_dir():
            partial = folder.with_name(f"{key}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                fill(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder
