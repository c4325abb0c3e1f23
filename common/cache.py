"""The cache folder. An entry appears whole and on disk, and is made anew if any of its files has changed since."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from fedshift.common.errors import UserError
from fedshift.common.files import files_key, flush, naming_a_full_disk, write_atomically

_KIND = re.compile(r"(archives|demo|extracted|frozen|objects|pixels)-\d+")  # FEDSHIFT_CACHE may hold other things too.
_FEW_FILES = 16


def cache_root() -> Path:
    if chosen := os.environ.get("FEDSHIFT_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedshift"


@contextmanager
def writing_the_cache() -> Iterator[None]:
    advice = "Run `fedshift cache prune`, or set FEDSHIFT_CACHE to a larger disk."
    with naming_a_full_disk(f"the cache in {cache_root()}", advice):
        yield


@dataclass(frozen=True)
class Entry:
    """Its seal, a file beside it, stands for the sizes and times of its files. The seal's time is its last use."""

    folder: Path

    @classmethod
    def of(cls, kind: str, key: str) -> "Entry":
        return cls(cache_root() / kind / key)

    def files(self) -> list[str]:
        return sorted(f"{place}/{name}" for place, _, names in os.walk(self.folder) for name in names)

    def size(self) -> int:
        """On disk, which for a sparse file is less than its length."""
        return sum(512 * os.lstat(file).st_blocks for file in self.files())

    def last_used(self) -> float:
        return (self._seal if self._seal.exists() else self.folder).stat().st_mtime

    def note_use(self) -> None:
        with suppress(OSError):  # A cache that is shared may be read-only.
            self._seal.touch()

    def is_whole(self) -> bool:
        return self.folder.is_dir() and self._seal.exists() and self._seal.read_bytes() == self._stamp()

    def fill(self, write: Callable[[Path], None]) -> None:
        """Call it under `lock`."""
        partial = self._beside("partial")
        for stale in (self.folder, partial):
            shutil.rmtree(stale, ignore_errors=True)
        partial.mkdir()
        try:
            write(partial)
            partial.rename(self.folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        files = self.files()
        if len(files) > _FEW_FILES:
            os.sync()  # One by one would take minutes.
        else:
            for path in (*map(Path, files), self.folder):
                flush(path)
        write_atomically(self._seal, self._stamp())

    def discard(self) -> None:
        """Its next reader makes it anew."""
        self._seal.unlink(missing_ok=True)

    def remove(self) -> bool:
        """False if it is being written."""
        try:
            with self.lock(timeout=0):
                self.discard()
                shutil.rmtree(self.folder)
        except Timeout:
            return False
        return True

    def lock(self, timeout: float = -1) -> FileLock:
        return FileLock(self._beside("lock"), timeout=timeout)

    @property
    def _seal(self) -> Path:
        return self._beside("seal")

    def _beside(self, ending: str) -> Path:
        return self.folder.with_name(f"{self.folder.name.removesuffix('.partial')}.{ending}")

    def _stamp(self) -> bytes:
        return files_key(self.files()).encode()


def cached_folder(kind: str, key: str, write: Callable[[Path], None]) -> Path:
    """Return a folder in the cache, which `write` fills once however many processes ask at the same time."""
    entry = Entry.of(kind, key)
    if not entry.is_whole():
        try:
            with writing_the_cache():
                entry.folder.parent.mkdir(parents=True, exist_ok=True)
                with entry.lock():
                    if not entry.is_whole():
                        entry.fill(write)
        except (PermissionError, NotADirectoryError) as error:
            raise UserError(f"Cannot write the cache: {error}. Set FEDSHIFT_CACHE to a writable folder.") from error
    entry.note_use()
    return entry.folder


def entries() -> list[Entry]:
    kinds = [folder for folder in sorted(cache_root().glob("*")) if _KIND.fullmatch(folder.name)]
    return [Entry(folder) for kind in kinds for folder in sorted(kind.glob("*")) if folder.is_dir()]


def prune(unused_for: float) -> int:
    """Remove the entries that have gone unused for that many seconds, and return the bytes that this frees."""
    freed = 0
    for entry in entries():
        if time.time() - entry.last_used() >= unused_for:
            size = entry.size()
            if entry.remove():
                freed += size
    return freed
