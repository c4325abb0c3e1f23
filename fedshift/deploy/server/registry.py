"""Which sites the server lets in.

Its bundle has a file for each site: a public key, or the hash of an invitation. The key that a site enrols with its
invitation is kept in the server's state, since the bundle may be read-only.
"""

import hashlib
import hmac
from dataclasses import dataclass
from pathlib import Path

from fedshift.common.errors import UserError
from fedshift.common.storage.files import make_private, write_atomically

INVITED = ".invited"


def invitation_hash(invitation: str) -> str:
    return hashlib.sha256(invitation.encode()).hexdigest()


def members(server: Path) -> dict[str, Path]:
    """Each site's file. A revoked one stays out even if a copy of the bundle has brought it back."""
    if not (server / "sites").is_dir():
        raise UserError(f"{server} is not a server's bundle: it has no folder 'sites'.")
    revoked = {path.read_bytes() for path in server.glob("revoked/*")}
    files = sorted(path for ending in (".pub", INVITED) for path in server.glob(f"sites/[!.]*{ending}"))
    return {path.stem: path for path in files if path.read_bytes() not in revoked}


@dataclass(frozen=True)
class Registry:
    bundle: Path
    state: Path

    def key_files(self) -> dict[str, Path]:
        """Of the sites that have a key."""
        files = {name: self._key_file(entry) for name, entry in members(self.bundle).items()}
        return {name: file for name, file in files.items() if file.exists()}

    def is_invited(self, site: str, invitation: str) -> bool:
        entry = members(self.bundle).get(site)
        if entry is None or entry.suffix != INVITED:
            return False
        return hmac.compare_digest(entry.read_bytes().strip(), invitation_hash(invitation).encode())

    def enrol(self, site: str, key: str) -> None:
        self._write(self._key_file(members(self.bundle)[site]), key)

    def keeps_its_state(self, site: str, state: str) -> bool:
        """Whether the site still has the state folder in which it first had a budget. A new key starts afresh."""
        file = self._file(members(self.bundle)[site], ".state")
        if not file.exists():
            self._write(file, state)
        return file.read_text() == state

    def _key_file(self, entry: Path) -> Path:
        return self._file(entry, ".pub") if entry.suffix == INVITED else entry

    def _file(self, entry: Path, ending: str) -> Path:
        return self.state / "sites" / f"{hashlib.sha256(entry.read_bytes().strip()).hexdigest()[:32]}{ending}"

    def _write(self, file: Path, text: str) -> None:
        make_private(file.parent)
        write_atomically(file, text.encode())
