"""A company's proxy, and a bad link, in one: it passes CONNECT on to one server, and can stall uploads.

The tests use it on loopback, and the container tests in a container: python proxy.py HOST:PORT LISTENING-PORT
"""

import select
import socket
import socketserver
import sys
import threading
from contextlib import suppress


class Proxy(socketserver.ThreadingTCPServer):
    """Whatever host a client names, it gets `server`, provided that it names that port."""

    daemon_threads = allow_reuse_address = True

    def __init__(self, server: tuple[str, int], address: tuple[str, int] = ("127.0.0.1", 0)) -> None:
        super().__init__(address, _Tunnel)
        self.destination, self.url = server, f"http://127.0.0.1:{self.server_address[1]}"
        self.requests: list[str] = []
        self.stall_after: int | None = None  # A connection that has uploaded this many bytes passes nothing more on.
        self.stalled = threading.Event()
        self._stalled_connections: list[socket.socket] = []

    def stall(self, connection: socket.socket) -> None:
        self._stalled_connections.append(connection)
        self.stalled.set()

    def recover(self) -> None:
        """Drop the stalled connections, and let new ones pass."""
        self.stall_after = None
        for connection in set(self._stalled_connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Tunnel(socketserver.StreamRequestHandler):
    server: Proxy

    def handle(self) -> None:
        method, target, _ = self.rfile.readline().decode().split()
        self.server.requests.append(f"{method} {target}")
        while self.rfile.readline().strip():
            pass
        if method != "CONNECT" or not target.endswith(f":{self.server.destination[1]}"):
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\n\r\n")
            return
        try:
            with socket.create_connection(self.server.destination) as upstream:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                self._relay(upstream)
        except OSError:
            return

    def _relay(self, upstream: socket.socket) -> None:
        uploaded = 0
        while True:
            sender = select.select([self.connection, upstream], [], [])[0][0]
            if not (content := sender.recv(2**16)):
                return
            if sender is upstream:
                self.connection.sendall(content)
                continue
            uploaded += len(content)
            if self.server.stall_after is not None and uploaded > self.server.stall_after:
                self.server.stall(self.connection)
            else:
                upstream.sendall(content)


if __name__ == "__main__":
    host, port = sys.argv[1].split(":")
    Proxy((host, int(port)), ("", int(sys.argv[2]))).serve_forever()
