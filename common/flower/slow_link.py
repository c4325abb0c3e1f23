"""Sending over a slow uplink. Flower gives a piece of 5 MiB 30 seconds, and 1 Mbit/s needs 42."""

from collections.abc import Iterator

import httpx
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext

from fedshift.common.protocol.activity import activity

_SLICE = 2**16  # bytes
_SLOWEST = 30_000  # bytes a second. The SuperLink gives an upload up if no piece arrives for three minutes.


class _Slices(httpx.SyncByteStream):
    """The time-out for writing then applies to each slice, and each counts as progress."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, len(self._content), _SLICE):
            yield self._content[start : start + _SLICE]
            activity.advance(images=0)


class WaitForASlowLink:
    """An interceptor for Flower's HTTP clients."""

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        request = context.request
        if len(request.content) > _SLICE:
            request.stream = _Slices(request.content)
            timeouts = request.extensions["timeout"]
            # Buffers on the way may hold the whole piece, and the answer comes only when they are empty.
            request.extensions["timeout"] = timeouts | {"read": timeouts["read"] + len(request.content) / _SLOWEST}
        return call_next(context)
