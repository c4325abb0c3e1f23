"""Fetching one file so that a broken transfer goes on where it stopped, and a wrong file is never kept."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import requests
from filelock import FileLock

from fedshift.common.errors import RunError, UserError

_ATTEMPTS = 3
_PARTIAL_CONTENT, _PAST_THE_END = 206, 416

Progress = Callable[[int, int | None], None]  # bytes so far, and in all


@dataclass(frozen=True)
class Remote:
    url: str
    name: str  # its path within the download folder
    checksum: str | None = None  # "<algorithm>:<hex digest>"


def fetch(remote: Remote, folder: Path, progress: Progress = lambda done, total: None) -> None:
    path = folder / remote.name
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():
            if not _matches(path, remote.checksum):
                raise UserError(f"{path} is there already, but its checksum is wrong. Move it away to fetch it again.")
            return
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                _transfer(remote.url, partial, progress)
                break
            except requests.RequestException as error:
                if attempt == _ATTEMPTS or isinstance(error, requests.HTTPError):
                    raise RunError(f"Cannot download {remote.url}: {error}\nRun the command again to go on.") from error
        if not _matches(partial, remote.checksum):
            partial.unlink()
            raise RunError(f"{remote.url} does not have its published checksum, so it was discarded.")
        partial.replace(path)


def _transfer(url: str, partial: Path, progress: Progress) -> None:
    """Raises if fewer bytes arrive than the server announced."""
    done = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={done}-"} if done else {})
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        if response.status_code == _PAST_THE_END and done:
            return
        response.raise_for_status()
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise requests.HTTPError("the server sent a web page instead of the file")
        done = done if response.status_code == _PARTIAL_CONTENT else 0
        total = done + int(length) if (length := response.headers.get("Content-Length")) else None
        with partial.open("ab" if done else "wb") as file:
            for chunk in response.iter_content(2**16):
                progress(done := done + file.write(chunk), total)


def _matches(path: Path, checksum: str | None) -> bool:
    if checksum is None:
        return True
    algorithm, _, expected = checksum.partition(":")
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == expected
