"""The outside code that a site's administrator has approved.

A bundle comes from the operator, so approvals are kept apart from it, in the home folder of the site's own user.
"""

import ast
import hashlib
from pathlib import Path

from fedshift.common.errors import UserError
from fedshift.common.storage.files import state_home


class Approvals:
    """Each is for one method or backbone, in a file of exactly that content."""

    def __init__(self, bundle: Path) -> None:
        self.folder = state_home() / "approved" / hashlib.sha256(bytes(bundle.resolve())).hexdigest()[:16]

    def approve(self, file: Path, name: str = "") -> Path:
        """Return the approval's file. `name` may be left out if the file has only one method."""
        if file.suffix != ".py" or not file.is_file():
            raise UserError(f"{file} is not a Python file.")
        content = file.read_bytes()
        name = name or _only_method(file)
        if not name.isidentifier():
            raise UserError(f"'{name}' is not the name of a class or a function.")
        approval = self.folder / f"{digest_of(content)}-{name}"
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        approval.write_text(f"{file.name}:{name}", encoding="utf-8")
        return approval

    def names_in(self, content: bytes) -> list[str]:
        return [path.name.partition("-")[2] for path in self.folder.glob(f"{digest_of(content)}-*")]

    def describe(self) -> list[str]:
        approvals = sorted(self.folder.glob("*-*"))
        lines = [f"Approved: {path.read_text(encoding='utf-8')}, by {path}" for path in approvals]
        return lines or ["No outside code is approved."]


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _only_method(file: Path) -> str:
    """Without running the file."""
    try:
        classes = [node for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.ClassDef)]
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{file} is not valid Python: {error}") from error
    methods = [each.name for each in classes if any(ast.unparse(base).endswith("Method") for base in each.bases)]
    if len(methods) != 1:
        raise UserError(f"Name the method or the backbone that may run, as in {file}:MyMethod.")
    return methods[0]
