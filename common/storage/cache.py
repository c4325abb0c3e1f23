"""The cache folder. An entry appears whole and on disk, and is made anew if any of its files has changed since.

An entry is removed once a file that it was made from has gone or changed, so that an erased image does not stay here.
An image's features stay for as long as any entry of pixels has its hash.
"""

import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from fedshift.common.errors import UserError
from fedshift.common.storage.files import files_key, flush, make_private, naming_a_full_disk, write_atomically

FEATURES = "features-1"
DIGESTS = "digests.npy"  # in an entry of pixels
# FEDSHIFT_CACHE may hold other things too.
_KIND = re.compile(r"(archives|demo|extracted|features|frozen|objects|pixels)-\d+")
_FEW_FILES = 16
_WITHOUT_SOURCES = ("demo", "features", "objects")  # These kinds list no files that they are made from.
_next_sweep = 0.0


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

    def note_sources(self, files: Sequence[str]) -> None:
        """Call it before the entry is made."""
        make_private(self.folder.parent)
        write_atomically(self._beside("sources"), json.dumps([files_key(files), *files]).encode())

    def lacks_sources(self) -> bool:
        return os.access(self.folder.parent, os.W_OK) and not self._beside("sources").exists()

    def is_outdated(self) -> bool:
        if self.folder.parent.name.startswith(_WITHOUT_SOURCES):
            return False
        try:
            key, *files = json.loads(self._beside("sources").read_bytes())
        except (FileNotFoundError, ValueError):
            return True
        return files_key(files) != key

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
                path.chmod(path.stat().st_mode & 0o700)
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
                shutil.rmtree(self.folder, ignore_errors=True)
                self._beside("sources").unlink(missing_ok=True)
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


def cached_folder(kind: str, key: str, write: Callable[[Path], None], sources: Sequence[str] = ()) -> Path:
    """Return a folder in the cache, which `write` fills once however many processes ask at the same time."""
    entry = Entry.of(kind, key)
    if not entry.is_whole() or entry.lacks_sources():
        try:
            with writing_the_cache():
                make_private(entry.folder.parent)
                with entry.lock():
                    entry.note_sources(sources)
                    if not entry.is_whole():
                        entry.fill(write)
                _remove_outdated_now_and_then()
        except (PermissionError, NotADirectoryError) as error:
            raise UserError(f"Cannot write the cache: {error}. Set FEDSHIFT_CACHE to a writable folder.") from error
    entry.note_use()
    return entry.folder


def entries() -> list[Entry]:
    kinds = [folder for folder in sorted(cache_root().glob("*")) if _KIND.fullmatch(folder.name)]
    return [Entry(folder) for kind in kinds for folder in sorted(kind.glob("*")) if folder.is_dir()]


def feature_file(entry: Entry, digest: int) -> Path:
    return entry.folder / f"{digest:016x}"


def remove_outdated() -> None:
    """Pixels are made from unpacked images, so those come first."""
    for entry in entries():
        with suppress(OSError):  # It may be another user's.
            if entry.is_outdated():
                entry.remove()


def remove_orphans() -> int:
    """Remove the features of images that no entry of pixels has, and return the bytes that this frees.

    A run calls it once it has read all its images, so that those which have only moved keep their features.
    """
    stored = [file for entry in entries() if entry.folder.parent.name == FEATURES for file in entry.folder.iterdir()]
    known = set()
    for file in cache_root().glob(f"pixels-*/*/{DIGESTS}"):
        with suppress(OSError, ValueError, EOFError):  # It may be damaged, or just going.
            known.update(np.load(file, allow_pickle=False).tolist())
    freed = 0
    for file in stored:
        with suppress(OSError, ValueError):
            if int(file.name, 16) not in known:
                freed += 512 * file.stat().st_blocks
                file.unlink()
    return freed


def _remove_outdated_now_and_then() -> None:
    """It takes a small share of the time, however many entries are made."""
    global _next_sweep
    if (began := time.monotonic()) >= _next_sweep:
        remove_outdated()
        _next_sweep = began + 50 * (time.monotonic() - began)


def shrink_to(size: float) -> None:
    """Remove the entries that have gone unused longest, until the rest take at most that many bytes."""
    for entry in sorted(entries(), key=Entry.last_used, reverse=True):
        if (size := size - entry.size()) < 0:
            entry.remove()
    remove_orphans()


def prune(unused_for: float) -> int:
    """Remove the entries that are outdated, or unused for that many seconds. Return the bytes that this frees."""
    freed = 0
    for entry in entries():
        if time.time() - entry.last_used() >= unused_for or entry.is_outdated():
            size = entry.size()
            if entry.remove():
                freed += size
    return freed + remove_orphans()
