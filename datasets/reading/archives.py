"""Unpacking a zip or tar archive into the cache, once."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from fedshift.common.errors import DiskFullError, UserError
from fedshift.common.storage.cache import cached_folder
from fedshift.common.storage.files import files_key, naming_a_full_disk

# An archive may unpack to this much, or to _RATIO times its own size if that is more. Images hardly compress.
_ALLOWANCE = 2**30
_RATIO = 20
_BLOCK = 4096  # what even an empty file takes, so that millions of them count too
_UTF8_FLAG = 0x800
_FAULTS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, KeyError, OSError, RuntimeError)


def unpacked(archive: Path) -> Path:
    sources = [str(archive.resolve())]
    return cached_folder("archives-1", files_key(sources), lambda folder: _unpack(archive, folder), sources)


def _unpack(archive: Path, folder: Path) -> None:
    limit = max(_ALLOWANCE, _RATIO * archive.stat().st_size)
    total = 0

    def admit(name: str, size: int) -> Path:
        """Check a member before any of it is read. Neither library yields more bytes than a member declares."""
        nonlocal total
        member = PurePosixPath(name.replace("\\", "/"))
        if member.is_absolute() or PureWindowsPath(name).drive or ".." in member.parts:
            raise UserError(f"{archive} is refused: its member '{name}' would be written outside its folder.")
        if (total := total + max(size, _BLOCK)) > limit:
            raise UserError(
                f"{archive} is refused: it unpacks to more than the size limit of {limit / 2**30:.1f} GiB. "
                "If you trust it, unpack it yourself and give the folder."
            )
        return folder / member

    def write(path: Path, content: IO[bytes]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with content, naming_a_full_disk(path), path.open("wb") as file:
            shutil.copyfileobj(content, file)

    try:
        if tarfile.is_tarfile(archive):
            with tarfile.open(archive) as tar:
                for item in (item for item in tar if not item.isdir()):
                    # A link is read from inside the archive, and written as a plain file.
                    if (content := _content(tar, item)) is None:
                        raise UserError(f"{archive} is refused: '{item.name}' is not a file, nor a link to one in it.")
                    write(admit(item.name, content.raw.size), content)  # type: ignore[attr-defined]
        elif zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as zipped:
                files = [entry for entry in zipped.infolist() if not entry.filename.endswith(("/", "\\"))]
                for entry, path in [(entry, admit(_name(entry), entry.file_size)) for entry in files]:
                    write(path, zipped.open(entry))
        else:
            raise UserError(f"{archive} is not a folder, a zip or tar archive, a manifest or a Parquet file.")
    except DiskFullError:
        raise
    except _FAULTS as error:
        raise UserError(f"Cannot unpack {archive}: {error}") from error


def _content(tar: tarfile.TarFile, item: tarfile.TarInfo) -> IO[bytes] | None:
    with suppress(KeyError):
        return tar.extractfile(item)
    return None


def _name(entry: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without saying so, and the standard then reads them as code page 437."""
    if not entry.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):
            return entry.filename.encode("cp437").decode()
    return entry.filename
