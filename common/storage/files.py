"""Reading and writing files. A crash or a power cut leaves either the old file or the new one."""

import errno
import hashlib
import json
import os
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fedshift.common.errors import DiskFullError, UserError
from fedshift.common.storage.formats import Format


@contextmanager
def naming_a_full_disk(what: object, advice: str = "Make room there, and try again.") -> Iterator[None]:
    """The operating system does not say which file it could not write. Of nested uses, the outermost names it."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise DiskFullError(error.errno, f"The disk is full, so {what} cannot be written. {advice}") from error


def name_for_a_file(name: str, room: int = 255) -> str:
    """Percent-encoded. If that takes more than `room` bytes, letters outside ASCII stay as they are."""
    encoded = quote(name, safe="")
    return (
        encoded if len(encoded) <= room else "".join(quote(char, safe="") if char.isascii() else char for char in name)
    )


def partial_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def state_home() -> Path:
    """For what this user has decided, apart from any run or bundle."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "fedshift"


def make_private(folder: Path) -> None:
    """Make the folder if need be, and keep other users out of it. One that another user owns is theirs to guard."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if (status := folder.stat()).st_mode & 0o077 and status.st_uid == os.geteuid():
        with suppress(OSError):  # Some file systems have no modes.
            folder.chmod(0o700)


def write_atomically(path: Path, content: bytes, mode: int = 0o600) -> None:
    partial = partial_of(path)
    try:
        with naming_a_full_disk(path):
            partial.touch(mode)
            partial.write_bytes(content)
            flush(partial)
            partial.replace(path)
            flush(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot do it for a folder.
            raise
    finally:
        os.close(descriptor)


class Output:
    """A file that the user has named after `flag`. Made before the work, it refuses what it could not write then.

    An existing file is replaced only if it is empty, or if `is_earlier_output` says so of it.
    """

    def __init__(self, path: Path, flag: str, is_earlier_output: Callable[[Path], bool]) -> None:
        self.path = path
        if path.is_dir() or not path.absolute().parent.is_dir():
            raise UserError(f"Cannot write {path}: {flag} needs the name of a file in a folder that exists.")
        if path.is_file() and path.stat().st_size and not is_earlier_output(path):
            raise UserError(
                f"{path} exists, and is not an earlier output of {flag}. Choose another name, or remove it."
            )

    def write(self, content: bytes) -> None:
        if self.path.exists() and not self.path.is_file():  # a pipe or a device, such as /dev/stdout
            with naming_a_full_disk(self.path):
                self.path.write_bytes(content)
        else:
            write_atomically(self.path.resolve(), content, 0o666)


def first_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


def read_toml(path: Path, form: Format, advice: Mapping[type[OSError], str] | None = None) -> dict[str, Any]:
    """A file that users edit, migrated, and without its version. `advice` says what to do if it cannot be opened."""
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
    values = form.migrated(values, path)
    del values[form.version_key]
    return values


def read_json(path: Path, form: Format) -> dict[str, Any]:
    """A file that fedshift has written, migrated."""
    try:
        values = json.loads(path.read_bytes())
        if form.version_key not in values:
            raise ValueError(f"it has no {form.version_key}")
        return form.migrated(values, path)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged or not from fedshift: {error}") from error


def write_json(path: Path, form: Format, values: Mapping[str, Any]) -> None:
    text = json.dumps(form.stamped(values), indent=2, allow_nan=False)
    write_atomically(path, f"{text}\n".encode())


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
