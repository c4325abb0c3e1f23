"""Where sites leave a signed note of what they are doing, learn which fedshift the server runs, and wait for messages.

It listens on loopback, behind the gateway. It keeps each site's latest note in a file, for a run to read.
"""

import base64
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from fedshift.common.bell import await_ring
from fedshift.common.errors import UserError
from fedshift.common.files import write_atomically
from fedshift.common.privacy.keys import read_public_key
from fedshift.common.sites import Note, Software
from fedshift.deploy.bundles import enrolled

ROUTE, SIGNATURE = "/fedshift/note", "Fedshift-Signature"
LONGEST_NOTE = 4096  # bytes


def sign(note: bytes, key: ec.EllipticCurvePrivateKey) -> str:
    return base64.b64encode(key.sign(note, ec.ECDSA(hashes.SHA256()))).decode()


class _Desk(ThreadingHTTPServer):
    request_queue_size = 256  # All sites may call at once.

    def __init__(self, bundle: Path, notes: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Visit)
        self._bundle, self._notes = bundle, notes
        self._versions: dict[str, str] = {}
        self._writing = threading.Lock()

    def take(self, content: bytes, signature: str) -> HTTPStatus:
        try:
            note = Note.model_validate_json(content)
            key = read_public_key(enrolled(self._bundle)[note.site])
            key.verify(base64.b64decode(signature), content, ec.ECDSA(hashes.SHA256()))
        except (ValueError, KeyError, InvalidSignature):
            return HTTPStatus.UNAUTHORIZED
        except (UserError, OSError):  # The bundle is being copied.
            return HTTPStatus.SERVICE_UNAVAILABLE
        if note.doing is not None:
            with self._writing:
                write_atomically(self._notes / f"{note.site}.json", content)
                if self._versions.get(note.site) != note.version:
                    print(f"{note.site} runs fedshift {note.version}.", flush=True)
                self._versions[note.site] = note.version
        if note.waits:
            await_ring(self._notes, note.site)
        return HTTPStatus.OK


class _Visit(BaseHTTPRequestHandler):
    server: _Desk
    timeout = 10

    def do_POST(self) -> None:
        content = self.rfile.read(min(int(self.headers.get("Content-Length", 0)), LONGEST_NOTE))
        status = self.server.take(content, self.headers.get(SIGNATURE, ""))
        answer = Software.own().model_dump_json().encode() if status == HTTPStatus.OK else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, format: str, *arguments: object) -> None:
        """Every site calls every few seconds."""


@contextmanager
def open_desk(bundle: Path, notes: Path) -> Iterator[int]:
    """Yields its port."""
    notes.mkdir(exist_ok=True)
    with _Desk(bundle, notes) as desk:
        threading.Thread(target=desk.serve_forever, daemon=True).start()
        try:
            yield desk.server_port
        finally:
            desk.shutdown()
