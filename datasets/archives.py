"""Unpacking a zip or tar archive into the cache, once."""

import hashlib
import lzma
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import IO

from fedshift.common.errors import UserError
from fedshift.common.files import cached_folder


def unpacked(archive: Path) -> Path:
    status = archive.stat()
    key = hashlib.sha256(repr((str(archive.resolve()), status.st_size, status.st_mtime_ns)).encode()).hexdigest()
    return cached_folder("archives-1", key[:32], lambda folder: _unpack(archive, folder))


def _unpack(archive: Path, folder: Path) -> None:
    def write(name: str, content: IO[bytes] | None) -> None:
        member = PurePosixPath(name.replace("\\", "/"))
        if member.is_absolute() or ".." in member.parts:
            raise UserError(f"{archive} is refused: its member '{name}' would be written outside its folder.")
        if content is None:
            raise UserError(f"{archive} is refused: its member '{name}' is not a plain file.")
        (folder / member).parent.mkdir(parents=True, exist_ok=True)
        with content, (folder / member).open("wb") as file:
            shutil.copyfileobj(content, file)

    try:
        if tarfile.is_tarfile(archive):
            with tarfile.open(archive) as tar:
                for item in tar:
                    if not item.isdir():  # A link is read from inside the archive, and written as a plain file.
                        write(item.name, tar.extractfile(item))
        elif zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as zipped:
                for entry in zipped.infolist():
                    if not entry.filename.endswith(("/", "\\")):
                        write(entry.filename, zipped.open(entry))
        else:
            raise UserError(f"{archive} is neither a folder nor a zip or tar archive.")
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, KeyError, OSError) as error:
        raise UserError(f"Cannot unpack {archive}: {error}") from error
