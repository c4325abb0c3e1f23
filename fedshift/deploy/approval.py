"""A strict site's choice of code: the hashes that its administrator has approved, and the test of what a run brings."""

import hashlib
import io
import re
import zipfile
from pathlib import Path

from fedshift.common.errors import UserError
from fedshift.common.files import write_atomically

APPROVED = "approved"  # a folder of the site's bundle, with a file named after each hash
# The bundle of a run only points at the fedshift that each machine has installed.
SHIMS = {f"job_{half}.py": f"from fedshift.{half}_app.app import app\n".encode() for half in ("server", "client")}
_DESCRIPTIONS = ("pyproject.toml", ".info/CONTENT")  # A strict site reads neither.
_LARGEST_FILE = 2**20
_MOST_FILES = 100


def approve(bundle: Path, file: Path) -> str:
    """Return the file's hash."""
    if file.suffix != ".py" or not file.is_file():
        raise UserError(f"{file} is not a Python file.")
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    (bundle / APPROVED).mkdir(exist_ok=True)
    (bundle / APPROVED / digest).write_text(f"{file.name}\n")
    return digest


def vet(archive: bytes, bundle: Path, state: Path) -> Path:
    """Unpack a run's approved files into a folder of their own. Anything else in its archive refuses the run."""
    files = {}
    with zipfile.ZipFile(io.BytesIO(archive)) as zipped:
        members = zipped.infolist()
        if len(members) > _MOST_FILES or any(member.file_size > _LARGEST_FILE for member in members):
            raise UserError("it is strict, and the run brings more than a method's file")
        for member in members:
            name = member.filename
            content = zipped.read(member)
            if name in _DESCRIPTIONS or SHIMS.get(name) == content:
                continue
            digest = hashlib.sha256(content).hexdigest()
            if not (re.fullmatch(r"[^/\\\0]+\.py", name) and (bundle / APPROVED / digest).is_file()):
                raise UserError(
                    f"it is strict, and has not approved {name!a} with the SHA-256 {digest}. "
                    "Its administrator can do so with `fedshift deploy approve`."
                )
            files[name] = content
    folder = state / "code" / hashlib.sha256(archive).hexdigest()[:32]
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_atomically(folder / name, content)
    return folder
