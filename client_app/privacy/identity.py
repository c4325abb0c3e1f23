"""Signatures between sites, so that the server cannot put keys of its own in the place of theirs."""

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from fedshift.client_app.privacy.keyring import Keyring
from fedshift.common.errors import RefusalError

_PURPOSE = b"fedshift secure aggregation\0"  # The same key signs the site's requests to the server.


class Identity:
    """That of a simulated client, which shares its machine with the server and so has nothing to prove."""

    def sign(self, statement: bytes) -> bytes:
        return b""

    def verify(self, site: str, statement: bytes, signature: bytes) -> None:
        pass


class SiteIdentity(Identity):
    """It serves one step of a masked sum, so that a key which was revoked meanwhile counts no more."""

    def __init__(self, keyring: Keyring) -> None:
        self._key = keyring.key()
        self._known = keyring.peers() | {keyring.site: self._key.public_key()}

    def sign(self, statement: bytes) -> bytes:
        return self._key.sign(_PURPOSE + statement, ec.ECDSA(hashes.SHA384()))

    def verify(self, site: str, statement: bytes, signature: bytes) -> None:
        if site not in self._known:
            raise RefusalError(f"it does not know the key of {site!a}, or does not accept it; its own log says which")
        try:
            self._known[site].verify(signature, _PURPOSE + statement, ec.ECDSA(hashes.SHA384()))
        except InvalidSignature:
            raise RefusalError(f"what the server relays from {site} does not bear that site's signature") from None
