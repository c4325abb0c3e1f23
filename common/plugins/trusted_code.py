"""Which outside code this user has chosen to run. A stored run may name any file or module, and no other is run."""

import hashlib
import shlex
from contextlib import suppress
from pathlib import Path

from fedshift.common.config.request import Request, is_stored
from fedshift.common.errors import UserError
from fedshift.common.storage.files import state_home
from fedshift.common.text import shown


def trust(reference: str) -> None:
    """`reference` is a method or a backbone. All of its file or module is trusted, also after an edit."""
    marker = _marker(reference)
    marker.parent.mkdir(0o700, parents=True, exist_ok=True)
    marker.write_text(f"{_place(reference)}\n", encoding="utf-8")


def check_code(request: Request) -> None:
    """Code that the user names is trusted from now on. Code that only a stored run names must be trusted already."""
    for key in ("method", "backbone"):
        reference = str(request.get(key))
        if ":" not in reference or _marker(reference).exists():
            continue
        if is_stored(request.layers[request.chosen_in(key)]):
            raise UserError(
                f"This run's {key} is the code in {shown(_place(reference))}, which you have not run here. "
                f"Read it first. To let it run, use: {shown(shlex.join(['fedshift', 'trust', reference]))}"
            )
        with suppress(OSError):  # Without a home folder, the run goes ahead all the same.
            trust(reference)


def _place(reference: str) -> str:
    return reference.rpartition(":")[0]


def _marker(reference: str) -> Path:
    return state_home() / "trusted" / hashlib.sha256(ascii(_place(reference)).encode()).hexdigest()[:32]
