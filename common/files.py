"""Writing files and folders so that a crash leaves either the old one or the new one."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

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
