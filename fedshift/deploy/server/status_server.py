"""Where sites enrol, send their signed heartbeats, learn each other's keys, and wait for messages.

It listens on loopback, behind the gateway. It keeps each site's latest heartbeat in a file, for a run to read.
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
from fedshift.common.protocol.site_messages import Heartbeat, Software, Welcome
from fedshift.common.protocol.wake_up import await_wake_up, given_up
from fedshift.common.storage.files import write_atomically
from fedshift.deploy.server.registry import Registry

ROUTE, SIGNATURE = "/fedshift/note", "Fedshift-Signature"
LONGEST_HEARTBEAT = 4096  # bytes

WELCOME = HTTPStatus.OK
INVITED = HTTPStatus.ACCEPTED  # The invitation is good, and still unused.
UNKNOWN = HTTPStatus.UNAUTHORIZED
INVITATION_USED = HTTPStatus.GONE
OTHER_STATE = HTTPStatus.CONFLICT


def sign(heartbeat: bytes, key: ec.EllipticCurvePrivateKey) -> str:
    return base64.b64encode(key.sign(heartbeat, ec.ECDSA(hashes.SHA256()))).decode()


def _verify(heartbeat: bytes, signature: str, key: ec.EllipticCurvePublicKey) -> None:
    key.verify(base64.b64decode(signature), heartbeat, ec.ECDSA(hashes.SHA256()))


class _StatusServer(ThreadingHTTPServer):
    request_queue_size = 256  # All sites may call at once.

    def __init__(self, registry: Registry, heartbeats: Path, on_enrolment: Callable[[], None]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self._registry, self._heartbeats = registry, heartbeats
        self._on_enrolment = on_enrolment
        self._own_key = public_key_text(read_server_key(registry.bundle / "server.key").public_key())
        self._versions: dict[str, str] = {}
        self._writing = threading.Lock()

    def take(self, content: bytes, signature: str) -> tuple[HTTPStatus, Software]:
        try:
            heartbeat = Heartbeat.model_validate_json(content)
            if (status := self._admit(heartbeat, content, signature)) != WELCOME:
                return status, Software.own()
            return WELCOME, self._serve(heartbeat, content)
        except (ValueError, KeyError, InvalidSignature):
            return UNKNOWN, Software.own()
        except (UserError, RunError, OSError):  # The bundle is being copied, or the SuperLink is busy.
            return HTTPStatus.SERVICE_UNAVAILABLE, Software.own()

    def _admit(self, heartbeat: Heartbeat, content: bytes, signature: str) -> HTTPStatus:
        if heartbeat.invitation and (status := self._enrol(heartbeat, content, signature)) != WELCOME:
            return status
        _verify(content, signature, read_public_key(self._registry.key_files()[heartbeat.site]))
        with self._writing:
            return (
                OTHER_STATE
                if heartbeat.state and not self._registry.keeps_its_state(heartbeat.site, heartbeat.state)
                else WELCOME
            )

    def _enrol(self, heartbeat: Heartbeat, content: bytes, signature: str) -> HTTPStatus:
        """An invitation takes one key. The site may show it again with that key."""
        if not self._registry.is_invited(heartbeat.site, heartbeat.invitation):
            return UNKNOWN
        with self._writing:
            known = self._registry.key_files().get(heartbeat.site)
            if not heartbeat.key:
                return INVITATION_USED if known else INVITED
            key = parse_public_key(heartbeat.key.encode(), heartbeat.site)
            _verify(content, signature, key)
            if known and read_public_key(known) != key:
                return INVITATION_USED
            if not known:
                self._registry.enrol(heartbeat.site, public_key_text(key))
                print(f"{heartbeat.site} has enrolled, with the key {fingerprint(key)}.", flush=True)
        self._on_enrolment()
        return WELCOME

    def _serve(self, heartbeat: Heartbeat, content: bytes) -> Welcome:
        """The frequent heartbeats of what a site is doing do not get the keys."""
        peers = None
        if heartbeat.doing is not None:
            with self._writing:
                write_atomically(self._heartbeats / f"{heartbeat.site}.json", content)
                if self._versions.get(heartbeat.site) != heartbeat.version:
                    print(f"{heartbeat.site} runs fedshift {heartbeat.version}.", flush=True)
                self._versions[heartbeat.site] = heartbeat.version
        else:
            if heartbeat.waits:
                await_wake_up(self._heartbeats, heartbeat.site)
            peers = {name: public_key_text(read_public_key(file)) for name, file in self._registry.key_files().items()}
        abandoned = tuple(given_up(self._heartbeats, heartbeat.site))
        return Welcome(**Software.own().model_dump(), key=self._own_key, peers=peers, given_up=abandoned)


class _Handler(BaseHTTPRequestHandler):
    server: _StatusServer
    timeout = 10

    def do_POST(self) -> None:
        content = self.rfile.read(min(int(self.headers.get("Content-Length", 0)), LONGEST_HEARTBEAT))
        status, answer = self.server.take(content, self.headers.get(SIGNATURE, ""))
        body = b"" if status == UNKNOWN else answer.model_dump_json().encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: object) -> None:
        """Every site calls every few seconds."""


@contextmanager
def open_status_server(registry: Registry, heartbeats: Path, on_enrolment: Callable[[], None]) -> Iterator[int]:
    """Yields its port."""
    heartbeats.mkdir(exist_ok=True)
    with _StatusServer(registry, heartbeats, on_enrolment) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
