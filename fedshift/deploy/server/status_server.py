"""Where sites enrol, leave a signed note of what they are doing, learn each other's keys, and wait for messages.

It listens on loopback, behind the gateway. It keeps each site's latest note in a file, for a run to read.
"""

import base64
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from fedshift.common.errors import RunError, UserError
from fedshift.common.privacy.keys import (
    fingerprint,
    parse_public_key,
    public_key_text,
    read_public_key,
    read_server_key,
)
from fedshift.common.protocol.site_messages import Note, Software, Welcome
from fedshift.common.protocol.wake_up import await_ring, given_up
from fedshift.common.storage.files import write_atomically
from fedshift.deploy.server.registry import Registry

ROUTE, SIGNATURE = "/fedshift/note", "Fedshift-Signature"
LONGEST_NOTE = 4096  # bytes

WELCOME = HTTPStatus.OK
INVITED = HTTPStatus.ACCEPTED  # The invitation is good, and still unused.
UNKNOWN = HTTPStatus.UNAUTHORIZED
INVITATION_USED = HTTPStatus.GONE
OTHER_STATE = HTTPStatus.CONFLICT


def sign(note: bytes, key: ec.EllipticCurvePrivateKey) -> str:
    return base64.b64encode(key.sign(note, ec.ECDSA(hashes.SHA256()))).decode()


def _verify(note: bytes, signature: str, key: ec.EllipticCurvePublicKey) -> None:
    key.verify(base64.b64decode(signature), note, ec.ECDSA(hashes.SHA256()))


class _Desk(ThreadingHTTPServer):
    request_queue_size = 256  # All sites may call at once.

    def __init__(self, registry: Registry, notes: Path, on_enrolment: Callable[[], None]) -> None:
        super().__init__(("127.0.0.1", 0), _Visit)
        self._registry, self._notes = registry, notes
        self._on_enrolment = on_enrolment
        self._own_key = public_key_text(read_server_key(registry.bundle / "server.key").public_key())
        self._versions: dict[str, str] = {}
        self._writing = threading.Lock()

    def take(self, content: bytes, signature: str) -> tuple[HTTPStatus, Software]:
        try:
            note = Note.model_validate_json(content)
            if (status := self._admit(note, content, signature)) != WELCOME:
                return status, Software.own()
            return WELCOME, self._serve(note, content)
        except (ValueError, KeyError, InvalidSignature):
            return UNKNOWN, Software.own()
        except (UserError, RunError, OSError):  # The bundle is being copied, or the SuperLink is busy.
            return HTTPStatus.SERVICE_UNAVAILABLE, Software.own()

    def _admit(self, note: Note, content: bytes, signature: str) -> HTTPStatus:
        if note.invitation and (status := self._enrol(note, content, signature)) != WELCOME:
            return status
        _verify(content, signature, read_public_key(self._registry.key_files()[note.site]))
        with self._writing:
            return OTHER_STATE if note.state and not self._registry.keeps_its_state(note.site, note.state) else WELCOME

    def _enrol(self, note: Note, content: bytes, signature: str) -> HTTPStatus:
        """An invitation takes one key. The site may show it again with that key."""
        if not self._registry.is_invited(note.site, note.invitation):
            return UNKNOWN
        with self._writing:
            known = self._registry.key_files().get(note.site)
            if not note.key:
                return INVITATION_USED if known else INVITED
            key = parse_public_key(note.key.encode(), note.site)
            _verify(content, signature, key)
            if known and read_public_key(known) != key:
                return INVITATION_USED
            if not known:
                self._registry.enrol(note.site, public_key_text(key))
                print(f"{note.site} has enrolled, with the key {fingerprint(key)}.", flush=True)
        self._on_enrolment()
        return WELCOME

    def _serve(self, note: Note, content: bytes) -> Welcome:
        """The frequent notes of what a site is doing do not get the keys."""
        peers = None
        if note.doing is not None:
            with self._writing:
                write_atomically(self._notes / f"{note.site}.json", content)
                if self._versions.get(note.site) != note.version:
                    print(f"{note.site} runs fedshift {note.version}.", flush=True)
                self._versions[note.site] = note.version
        else:
            if note.waits:
                await_ring(self._notes, note.site)
            peers = {name: public_key_text(read_public_key(file)) for name, file in self._registry.key_files().items()}
        abandoned = tuple(given_up(self._notes, note.site))
        return Welcome(**Software.own().model_dump(), key=self._own_key, peers=peers, given_up=abandoned)


class _Visit(BaseHTTPRequestHandler):
    server: _Desk
    timeout = 10

    def do_POST(self) -> None:
        content = self.rfile.read(min(int(self.headers.get("Content-Length", 0)), LONGEST_NOTE))
        status, answer = self.server.take(content, self.headers.get(SIGNATURE, ""))
        body = b"" if status == UNKNOWN else answer.model_dump_json().encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: object) -> None:
        """Every site calls every few seconds."""


@contextmanager
def open_desk(registry: Registry, notes: Path, on_enrolment: Callable[[], None]) -> Iterator[int]:
    """Yields its port."""
    notes.mkdir(exist_ok=True)
    with _Desk(registry, notes, on_enrolment) as desk:
        threading.Thread(target=desk.serve_forever, daemon=True).start()
        try:
            yield desk.server_port
        finally:
            desk.shutdown()
