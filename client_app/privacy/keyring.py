"""A site's private key, and the other sites' public keys as it first saw them."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import ec

from fedshift.common.privacy.keys import (
    INVITATION,
    PEERS,
    fingerprint,
    new_private_key,
    parse_public_key,
    read_invitation,
    read_private_key,
    read_public_key,
)
from fedshift.common.storage.files import make_private, write_atomically


@dataclass(frozen=True)
class Keyring:
    """`private_folder` also holds the site's ledgers. So a site that has lost those has lost its key with them."""

    site: str
    bundle: Path
    private_folder: Path
    allowed: Collection[str] = ()  # if there are any, the fingerprints of the only keys that it accepts

    @property
    def invitation(self) -> str:
        """Empty for a site whose key lies in its bundle."""
        return read_invitation(self.bundle / INVITATION) if (self.bundle / INVITATION).exists() else ""

    @property
    def key_file(self) -> Path:
        if not self.invitation:
            return self.bundle / "site.key"
        return self._folder / f"{_short_hash(self.invitation.encode())}.key"

    def key(self) -> ec.EllipticCurvePrivateKey:
        return read_private_key(self.key_file)

    def make_key(self) -> None:
        """Once for each invitation."""
        if self.invitation and not self.key_file.exists():
            make_private(self._folder)
            write_atomically(self.key_file, new_private_key())

    def peers(self) -> dict[str, ec.EllipticCurvePublicKey]:
        pins = {name: read_public_key(pin) for name, pin in self._pins().items() if not self._revocation(name).exists()}
        return {name: key for name, key in pins.items() if not self.allowed or fingerprint(key) in self.allowed}

    def learn(self, offered: Mapping[str, str]) -> list[str]:
        """Follow the server's list of the sites' keys, and return what the administrator should know."""
        make_private(self._folder)
        known = self.peers()
        news = [self._consider(name, text, known) for name, text in sorted(offered.items()) if name != self.site]
        for name in sorted(known.keys() - offered.keys()):
            self._revocation(name).touch()
            news.append(f"The site {name} was revoked. Its key counts no more.")
        return [line for line in news if line]

    def _consider(self, name: str, text: str, known: Mapping[str, ec.EllipticCurvePublicKey]) -> str:
        key = parse_public_key(text.encode(), f"The key of {name}")
        if known.get(name) == key:
            return ""
        pin = self._pins().get(name)
        if self.allowed and fingerprint(key) not in self.allowed:
            return f"Warning: the key {fingerprint(key)} of {name} is not among this site's `peers`, so it is not used."
        if not self.allowed and pin and read_public_key(pin) != key:
            self._revocation(name).touch()
            return (
                f"Warning: the server gives another key for {name}, {fingerprint(key)}. No sum is masked with it. "
                f"If that site's administrator confirms it, delete {pin}."
            )
        write_atomically(self._folder / f"{name}.pub", text.encode())
        self._revocation(name).unlink(missing_ok=True)
        return f"The site {name} has the key {fingerprint(key)}. Compare that with its administrator."

    def describe(self) -> list[str]:
        own = {self.site: self.key().public_key()} if self.key_file.exists() else {}
        return [f"{fingerprint(key)}  {name}" for name, key in sorted((self.peers() | own).items())]

    @property
    def _folder(self) -> Path:
        return self.private_folder / f"federation-{_short_hash((self.bundle / 'ca.crt').read_bytes())}"

    def _pins(self) -> dict[str, Path]:
        """An administrator may pin a key beforehand, in the bundle."""
        return {pin.stem: pin for folder in (self.bundle / PEERS, self._folder) for pin in folder.glob("*.pub")}

    def _revocation(self, name: str) -> Path:
        return self._folder / f"{name}.revoked"


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(b"".join(content.split())).hexdigest()[:16]
