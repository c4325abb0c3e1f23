"""The code that comes with a run, and the test that it must pass at a site."""

import io
import re
import shutil
import zipfile
from pathlib import Path

from fedshift.client_app.privacy.approvals import Approvals, digest_of
from fedshift.common.errors import RefusalError
from fedshift.common.storage.files import make_private, write_atomically

# The bundle of a run only points at the fedshift that each machine has installed.
SHIMS = {f"job_{half}.py": f"from fedshift.{half}_app.app import app\n".encode() for half in ("server", "client")}
_DESCRIPTIONS = ("pyproject.toml", ".info/CONTENT")  # A site reads neither.
_LARGEST_FILE = 2**20
_MOST_FILES = 100


def vet(archive: bytes, approvals: Approvals | None, state: Path) -> Path:
    """Unpack a run's Python files into a folder of their own. A site that is not strict has no `approvals` to ask."""
    files = {}
    with zipfile.ZipFile(io.BytesIO(archive)) as zipped:
        members = zipped.infolist()
        if len(members) > _MOST_FILES or any(member.file_size > _LARGEST_FILE for member in members):
            raise RefusalError("the run brings more than a method's file")
        for member in members:
            name = member.filename
            content = zipped.read(member)
            if name in _DESCRIPTIONS or SHIMS.get(name) == content:
                continue
            if not re.fullmatch(r"[^/\\\0]+\.py", name):
                raise RefusalError(f"the run brings more than a method's file: {name!a}")
            if approvals and not approvals.names_in(content):
                raise RefusalError(
                    f"it is strict, and has not approved {name!a} with the SHA-256 {digest_of(content)}. "
                    "Its administrator can do so with `fedshift deploy approve`."
                )
            files[name] = content
    folder = state / "code" / digest_of(archive)[:32]
    shutil.rmtree(folder, ignore_errors=True)  # Whatever lies beside a file could be imported by it.
    make_private(folder)
    for name, content in files.items():
        write_atomically(folder / name, content)
    return folder
