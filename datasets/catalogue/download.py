"""Fetching one file so that a wrong file is never kept, and a user's own is never replaced."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path

import requests
from filelock import FileLock
from rich.progress import track

from fedshift.common.errors import RunError, UserError
from fedshift.common.storage.files import partial_of

_ATTEMPTS = 3
_PARTIAL_CONTENT, _PAST_THE_END = 206, 416
_CHUNK = 2**16


@dataclass(frozen=True)
class Remote:
    """A file on a web server. A broken transfer goes on where it stopped, since these files reach gigabytes."""

    url: str
    name: str  # its path within the download folder
    checksum: str | None = None  # "<algorithm>:<hex digest>"

    def transfer(self, partial: Path) -> None:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                return _append_the_rest(self.url, partial)
            except requests.RequestException as error:
                if attempt == _ATTEMPTS or isinstance(error, requests.HTTPError):
                    raise RunError(f"Cannot download {self.url}: {error}\nRun the command again to go on.") from error


@dataclass(frozen=True)
class HubFile:
    """A file of a dataset on the Hugging Face hub. The hub's own client fetches it, and shows its progress."""

    repository: str
    revision: str | None
    path: str  # within the repository
    name: str
    checksum: str | None

    def transfer(self, partial: Path) -> None:
        from huggingface_hub import hf_hub_download

        staging = partial.with_suffix(".hub")
        try:
            fetched = hf_hub_download(
                self.repository, self.path, repo_type="dataset", revision=self.revision, local_dir=staging
            )
        except Exception as error:  # The hub's client raises errors of several libraries.
            raise RunError(f"Cannot download {self.path} of {self.repository}: {error}") from error
        Path(fetched).replace(partial)
        shutil.rmtree(staging)


def fetch(remote: Remote | HubFile, folder: Path) -> None:
    path = folder / remote.name
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_of(path)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():
            if not _matches(path, remote.checksum):
                raise UserError(f"{path} is there already, but its checksum is wrong. Move it away to fetch it again.")
            return
        remote.transfer(partial)
        if not _matches(partial, remote.checksum):
            partial.unlink()
            raise RunError(f"{remote.name} does not have its published checksum, so it was discarded.")
        partial.replace(path)


def _append_the_rest(url: str, partial: Path) -> None:
    """Raises if fewer bytes arrive than the server announced."""
    done = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity"}
    if done:
        headers["Range"] = f"bytes={done}-"
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        if response.status_code == _PAST_THE_END and done:
            return
        response.raise_for_status()
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise requests.HTTPError("the server sent a web page instead of the file")
        length = int(response.headers.get("Content-Length", 0))
        chunks = track(response.iter_content(_CHUNK), "Downloading", total=length / _CHUNK or None, transient=True)
        with partial.open("ab" if response.status_code == _PARTIAL_CONTENT else "wb") as file:
            file.writelines(chunks)


def _matches(path: Path, checksum: str | None) -> bool:
    if checksum is None:
        return True
    algorithm, _, expected = checksum.partition(":")
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == expected
