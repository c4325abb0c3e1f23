"""Signatures between sites, so that the server cannot put keys of its own in the place of theirs."""

import re
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from fedshift.common.errors import UserError
from fedshift.common.privacy.keys import PEERS, read_private_key, read_public_key
from fedshift.common.sites import NAME_PATTERN

_PURPOSE = b"fedshift secure aggregation\0"  # The same key signs the site's requests to the server.


class Identity:
    """That of a simulated client, which shares its machine with the server and so has nothing to prove."""

    def sign(self, statement: bytes) -> bytes:
        return b""

    def verify(self, site: str, statement: bytes, signature: bytes) -> None:
        pass


class SiteIdentity(Identity):
    def __init__(self, site: str, bundle: Path) -> None:
        self._site = site
        self._peers = bundle / PEERS
        self._key = read_private_key(bundle / "site.key")

    def sign(self, statement: bytes) -> bytes:
        return self._key.sign(_PURPOSE + statement, ec.ECDSA(hashes.SHA384()))

    def verify(self, site: str, statement: bytes, signature: bytes) -> None:
        try:
            self.key_of(site).verify(signature, _PURPOSE + statement, ec.ECDSA(hashes.SHA384()))
        except InvalidSignature:
            raise UserError(f"what the server relays from {site} does not bear that site's signature") from None

    def key_of(self, site: str) -> ec.EllipticCurvePublicKey:
        if site == self._site:
            return self._key.public_key()
        if not (re.fullmatch(NAME_PATTERN, site) and (self._peers / f"{site}.pub").is_file()):
            raise UserError(f"it does not know the key of {site!a}. Its administrator puts that into its {PEERS}/")
        return read_public_key(self._peers / f"{site}.pub")
