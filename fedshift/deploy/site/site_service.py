"""A site's service: it fetches messages from the server, has a worker answer them, and says what it is doing."""

import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import httpx
from flwr.app import Error, Message

from fedshift.client_app.privacy.approvals import Approvals
from fedshift.client_app.privacy.ledgers import Salt
from fedshift.client_app.privacy.sent_log import discreet, log_reply
from fedshift.common.errors import RefusalError, RunError
from fedshift.common.flower import codes
from fedshift.common.flower.download import LostMessageError
from fedshift.common.flower.fleet import OFFLINE_AFTER, Announcement, Fleet, RunEndedError
from fedshift.common.flower.signing import is_signed
from fedshift.common.privacy.keys import parse_public_key
from fedshift.common.protocol.activity import activity
from fedshift.common.protocol.site_messages import IDLE, Heartbeat, Welcome
from fedshift.common.storage import cache
from fedshift.common.training.devices import describe_device, device_warning, pick_device
from fedshift.datasets.partition.site_data import describe_site
from fedshift.deploy.environment import note_health, service_state
from fedshift.deploy.site.run_code import vet
from fedshift.deploy.site.site_bundle import SiteBundle
from fedshift.deploy.site.status_client import SET_THE_CLOCK, CertificateError, StatusClient, UnreachableError
from fedshift.deploy.site.worker import Worker

_ONLINE_FILE = "online"  # It holds the node's id while the SuperLink counts the site as online.
_HEARTBEAT_EVERY = _RETRY_AFTER = 2  # seconds
_ASK_ABOUT_RUNS_EVERY = 5
_TIDY_EVERY = 60
_TELL_THE_SUPERLINK_EVERY = 10  # Each call costs the SuperLink more than a heartbeat costs the status server.


class _NotAwaitedError(Exception):
    """The server has given the message up, or it is past its time to live."""


def run_site(folder: Path, data: Path, state: Path) -> NoReturn:
    """Check this site's settings and images, then serve until it is stopped or turned away."""
    bundle = SiteBundle.read(folder, data, state)
    bundle.use_proxy()
    node = bundle.node
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))
    with service_state(folder, state):
        _say("\n".join(describe_site(bundle.list_images())))
        if warning := device_warning(node.device):
            _say(f"Warning: {warning}")
        _say(f"It computes on {describe_device(pick_device(node.device))}, with {node.threads} thread(s).")
        node.keyring.make_key()
        Salt.lasting(node.private_folder)
        for line in (*bundle.describe_policy(), "The keys that it knows:", *bundle.describe_keys()):
            _say(line)
        _Service(bundle).serve()


class _Service:
    def __init__(self, bundle: SiteBundle) -> None:
        self._bundle, self._config = bundle, bundle.node
        self._status_client = StatusClient(bundle)
        self._fleet = Fleet(bundle.server, bundle.authority, self._config.keyring.key(), self._on_trouble)
        self._spare = Worker()
        self._runs: dict[int, tuple[Path, Worker]] = {}  # each with the folder of its code
        self._asked_about_runs = time.monotonic()
        self._tidied = -math.inf
        self._peers: dict[str, str] | None = None
        self._given_up: tuple[str, ...] = ()
        self._trouble = ""
        self._stopping = threading.Event()
        # What the heartbeats say:
        self._activity, self._message = activity, ""
        self._idle_for = 0.0

    def serve(self) -> NoReturn:
        try:
            with self._online():
                while True:
                    self._answer_next()
        finally:
            for worker in (self._spare, *(worker for _, worker in self._runs.values())):
                worker.end()

    @contextmanager
    def _online(self) -> Iterator[None]:
        marker = self._config.state / _ONLINE_FILE
        self._await_welcome()
        if marker.exists() and marker.read_text().isdigit():  # We crashed, and the SuperLink has not noticed yet.
            self._fleet.leave(int(marker.read_text()))
        self._join()
        node_id = self._fleet.node.node_id
        marker.write_text(str(node_id))
        _say(f"Connected to {self._bundle.server} {self._status_client.way()}. SuperNode ID: {node_id}")
        in_touch = threading.Thread(target=self._keep_in_touch, daemon=True)
        in_touch.start()
        try:
            yield
        finally:
            self._stopping.set()
            in_touch.join(1)  # A heartbeat after leaving would bring the node back online.
            if self._fleet.leave(node_id):
                marker.unlink()

    def _await_welcome(self) -> None:
        while True:
            try:
                welcome = self._status_client.require_welcome()
                self._server_key = parse_public_key(welcome.key.encode(), "The server's key")
                self._hear(welcome)
                return
            except UnreachableError as error:
                self._wait_out(error)

    def _hear(self, welcome: Welcome | None) -> None:
        if welcome is None:
            return
        self._given_up = welcome.given_up
        if welcome.peers is not None and welcome.peers != self._peers:
            for line in self._config.keyring.learn(welcome.peers):
                _say(line)
            self._peers = welcome.peers

    def _join(self) -> None:
        deadline = time.monotonic() + OFFLINE_AFTER + 10
        while not self._fleet.join():
            if time.monotonic() > deadline:
                raise RunError("The server does not let this key in. Another machine is using it, or it was revoked.")
            self._wait_out(
                RunError("The server counts this site as online already. After a crash, that lasts a minute.")
            )

    def _on_trouble(self, error: httpx.HTTPError) -> None:
        if isinstance(error, httpx.HTTPStatusError) and error.response.status_code == httpx.codes.UNAUTHORIZED:
            self._await_welcome()  # It raises the reason, if it can find one.
            raise RunError(
                f"The server turns this site away. Its key was revoked, or its clock is off. {SET_THE_CLOCK}"
            )
        explained = self._status_client.explain(error)
        if isinstance(explained, CertificateError):
            raise explained from error
        self._wait_out(explained)

    def _wait_out(self, trouble: RunError) -> None:
        if str(trouble) != self._trouble:
            _say(f"{trouble} Trying again.")
        self._trouble = str(trouble)
        time.sleep(_RETRY_AFTER)

    def _keep_in_touch(self) -> None:
        """Whatever stands in the way here, the main thread meets it too and deals with it."""
        next_beat = 0.0
        while not self._stopping.is_set():
            if (self._trouble or time.monotonic() > next_beat) and self._fleet.beat():
                next_beat = time.monotonic() + _TELL_THE_SUPERLINK_EVERY
                if self._trouble:
                    _say("The server answers.")
                self._trouble = ""
                with suppress(OSError):  # On a full disk the site stays online, and says why it cannot answer.
                    note_health(self._config.state)
            with suppress(RunError):
                heartbeat = Heartbeat.of(self._config.site, self._activity, self._message, self._idle_for)
                self._hear(self._status_client.tell(self._config.as_told(heartbeat)).welcome)
            self._stopping.wait(_HEARTBEAT_EVERY)

    def _begin(self, doing: str) -> None:
        """Work of this process, as against a worker's."""
        activity.begin(doing)
        self._activity = activity

    def _answer_next(self) -> None:
        try:
            announced = self._await_message()
            self._message, self._idle_for = announced.download.id, 0.0
            self._begin("receiving")
            message = self._fleet.receive(announced)
            if not is_signed(message, self._server_key, self._fleet.node.node_id):
                _say("Warning: a message does not bear the server's signature, so it is dropped.")
                return
            self._require_awaited(message)
            kind = message.metadata.message_type
            started = time.monotonic()
            reply = self._work_on(message)
            self._begin("sending its reply")
            self._fleet.send(reply)
            _say(f"Answered a {kind} message of Flower's run {announced.run} in {time.monotonic() - started:.1f} s.")
        except RunEndedError:
            _say("The run has ended, so its last message goes unanswered.")
        except _NotAwaitedError:
            _say("The server no longer waits for a message, so it is dropped.")
        except (LostMessageError, httpx.HTTPStatusError) as error:
            _say(f"Warning: a message was lost: {error}")
            time.sleep(_RETRY_AFTER)

    def _await_message(self) -> Announcement:
        self._begin(IDLE)
        first_look = None
        while True:
            self._hear(self._status_client.await_message(self._config.site))
            if announced := self._fleet.poll():
                return announced
            first_look = first_look or time.monotonic()
            self._idle_for = time.monotonic() - first_look
            self._end_finished_runs()
            self._tidy_the_cache()

    def _tidy_the_cache(self, at_once: bool = False) -> None:
        if at_once or time.monotonic() - self._tidied > _TIDY_EVERY:
            with suppress(OSError):
                cache.remove_outdated()
                cache.shrink_to(self._config.max_cache_gb * 1e9)
            self._tidied = time.monotonic()

    def _require_awaited(self, message: Message) -> None:
        head = message.metadata
        if head.message_id in self._given_up or time.time() > head.created_at + head.ttl:
            raise _NotAwaitedError

    def _work_on(self, message: Message) -> Message:
        run = message.metadata.run_id
        try:
            code, worker = self._worker_of(run)
        except RefusalError as refusal:
            return self._error_reply(message, discreet(refusal))
        self._begin("starting")
        try:
            worker.give(self._config.as_config() | {"code": str(code)}, message)
            while (reply := worker.reply(patience=0.5)) is None:
                self._activity = worker.activity()
                self._end_finished_runs()
                if run not in self._runs:
                    raise RunEndedError
                self._require_awaited(message)
        except _NotAwaitedError:
            worker.end()
            raise
        except (EOFError, ConnectionError):
            _say(f"Warning: its worker died with status {worker.end()}.")
            return self._error_reply(
                message, Error(codes.UNKNOWN, "its worker died; if memory ran out, lower batch-size")
            )
        return reply

    def _error_reply(self, message: Message, error: Error) -> Message:
        reply = Message(error, reply_to=message)
        log_reply(self._config, dict(message.content.config_records.get("config") or {}), reply)
        return reply

    def _worker_of(self, run: int) -> tuple[Path, Worker]:
        if run in self._runs and not self._runs[run][1].is_alive():
            self._runs.pop(run)[1].end()
        if run not in self._runs:
            self._end_finished_runs(at_once=True)  # They may hold the GPU's memory.
            self._tidy_the_cache(at_once=True)
            approvals = Approvals(self._config.keyring.bundle) if self._config.strict else None
            self._runs[run] = (vet(self._fleet.code_of(run), approvals, self._config.state), self._spare)
            self._spare = Worker()
        return self._runs[run]

    def _end_finished_runs(self, at_once: bool = False) -> None:
        if at_once or time.monotonic() - self._asked_about_runs > _ASK_ABOUT_RUNS_EVERY:
            for run in [run for run in self._runs if not self._fleet.is_running(run)]:
                self._runs.pop(run)[1].end()
            self._asked_about_runs = time.monotonic()


def _say(text: str) -> None:
    print(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}", flush=True)
