"""A node's side of the SuperLink's Fleet API.

Flower's own SuperNode looks for messages every three seconds, gives each a new process, waits for ever if that
process dies, and exits with status 0 when it is turned away. So a site makes these calls itself.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL
from flwr.common.serde import message_to_proto, run_from_proto
from flwr.proto.fab_pb2 import GetFabRequest
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest, PullMessagesRequest, PushMessagesRequest
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import (
    ConfirmMessageReceivedRequest,
    PullObjectRequest,
    PullObjectResponse,
    PushObjectRequest,
)
from flwr.proto.node_pb2 import Node
from flwr.proto.run_pb2 import GetRunRequest
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree, no_object_id_recompute
from flwr.supercore.interceptors import RuntimeVersionHttpInterceptor
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.run import Run
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedshift.common.flower.busy import RepeatWhileBusy
from fedshift.common.flower.download import Download
from fedshift.common.flower.slow_link import WaitForASlowLink
from fedshift.common.protocol.activity import activity

# The SuperLink takes a request whose signed time is at most this many seconds ahead of its own clock, or behind it.
CLOCK_AHEAD, CLOCK_BEHIND = 5, 300
OFFLINE_AFTER = 2 * HEARTBEAT_DEFAULT_INTERVAL  # seconds without a heartbeat

Response = TypeVar("Response")


class RunEndedError(Exception):
    """The run that a call is about has finished, failed or been stopped."""


@dataclass(frozen=True)
class Announcement:
    run: int
    download: Download


class Fleet:
    """When a call gets no answer or is not authorised, `on_trouble` either raises or returns to have it repeated."""

    def __init__(
        self,
        address: str,
        authority: bytes,
        key: ec.EllipticCurvePrivateKey,
        on_trouble: Callable[[httpx.HTTPError], None],
    ) -> None:
        signing = NodeAuthHttpInterceptor(key, key.public_key())
        interceptors: Any = [RuntimeVersionHttpInterceptor("SuperNode"), signing, WaitForASlowLink(), RepeatWhileBusy()]
        self._client = FleetHttpClient.from_server_address(address, False, authority, interceptors)
        self._client._client.follow_redirects = False  # A site talks to the server alone.
        self._public_key = public_key_to_bytes(key.public_key())
        self._on_trouble = on_trouble
        self.node = Node()

    def join(self) -> bool:
        """False if the SuperLink does not know the key, or counts its node as online already."""
        request = ActivateNodeRequest(public_key=self._public_key, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL)
        try:
            self.node = Node(node_id=self._call(self._client.ActivateNode, request).node_id)
        except httpx.HTTPStatusError:
            return False
        return True

    def leave(self, node_id: int) -> bool:
        """One attempt, so that a site can always be stopped."""
        with suppress(httpx.HTTPError):
            self._client.DeactivateNode(DeactivateNodeRequest(node_id=node_id))
            return True
        return False

    def beat(self) -> bool:
        """One attempt to say that this node is alive."""
        request = SendNodeHeartbeatRequest(node=self.node, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL)
        with suppress(httpx.HTTPError):
            return self._client.SendNodeHeartbeat(request).success
        return False

    def poll(self) -> Announcement | None:
        response = self._call(self._client.PullMessages, PullMessagesRequest(node=self.node))
        if not response.messages_list:
            return None
        return Announcement(response.messages_list[0].metadata.run_id, Download(response.message_object_trees[0]))

    def receive(self, announced: Announcement) -> Message:
        where: dict[str, Any] = {"node": self.node, "run_id": announced.run}

        def pull(piece: str) -> PullObjectResponse:
            return self._call(self._client.PullObject, PullObjectRequest(**where, object_id=piece))

        while (message := announced.download.advance(pull)) is None:
            time.sleep(0.1)
        confirmation = ConfirmMessageReceivedRequest(**where, message_object_id=announced.download.id)
        self._call(self._client.ConfirmMessageReceived, confirmation)
        return message

    def send(self, reply: Message) -> None:
        with no_object_id_recompute():
            reply.metadata.__dict__["_message_id"] = reply.object_id  # as Flower itself does
            tree = get_object_tree(reply)
            pieces = get_all_nested_objects(reply)
        heading = message_to_proto(remove_content_from_message(reply))
        announcement = PushMessagesRequest(node=self.node, messages_list=[heading], message_object_trees=[tree])
        wanted = self._call(self._client.PushMessages, announcement)
        where: dict[str, Any] = {"node": self.node, "run_id": reply.metadata.run_id, "session_id": wanted.session_id}
        for piece in wanted.objects_to_push:
            with no_object_id_recompute():
                content = pieces[piece].deflate()
            self._call(self._client.PushObject, PushObjectRequest(**where, object_id=piece, object_content=content))
            activity.advance(images=0)

    def is_running(self, run_id: int) -> bool:
        """True also if the SuperLink cannot say, so that no work is given up for that."""
        try:
            with suppress(httpx.HTTPStatusError):
                self._run(run_id)
        except RunEndedError:
            return False
        return True

    def code_of(self, run_id: int) -> bytes:
        """The archive that came with the run."""
        request = GetFabRequest(node=self.node, hash_str=self._run(run_id).fab_hash, run_id=run_id)
        return self._call(self._client.GetFab, request).fab.content

    def _run(self, run_id: int) -> Run:
        return run_from_proto(self._call(self._client.GetRun, GetRunRequest(node=self.node, run_id=run_id)).run)

    def _call(self, method: Callable[[Any], Response], request: object) -> Response:
        while True:
            try:
                return method(request)
            except httpx.TransportError as error:
                self._on_trouble(error)
            except httpx.HTTPStatusError as error:
                if error.response.status_code == httpx.codes.FORBIDDEN:
                    raise RunEndedError from error
                if error.response.status_code not in (401, 502, 503, 504):
                    raise
                self._on_trouble(error)
