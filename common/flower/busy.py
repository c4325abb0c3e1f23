"""Outlasting a SuperLink whose database is locked.

A request waits five seconds for the lock. It then gets status 500, or if it brings a piece of a message, the answer
that the piece was not stored. Flower tries neither again. It happens on a loaded server while several sites upload.
"""

import time

import httpx
from flwr.proto.message_pb2 import PushObjectRequest, PushObjectResponse
from flwr.serverapp import Grid
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.superlink.grid import HttpGrid

_PAUSES = (0.5, 1, 2, 4)  # seconds. They come to an end, since that status can also have a cause that lasts.


class RepeatWhileBusy:
    """An interceptor for Flower's HTTP clients."""

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        for pause in _PAUSES:
            response = call_next(context)
            if not _was_busy(context, response):
                return response
            response.close()
            time.sleep(pause)
        return call_next(context)


def _was_busy(context: ProtobufRequestContext, response: httpx.Response) -> bool:
    """A piece also counts as not stored if an attempt whose answer was lost has stored it. No harm is done."""
    if isinstance(context.message, PushObjectRequest) and response.is_success:
        return not PushObjectResponse.FromString(response.content).stored
    return response.status_code == httpx.codes.INTERNAL_SERVER_ERROR


def make_patient(grid: Grid) -> None:
    if isinstance(grid, HttpGrid):
        grid._runtime_client._interceptors += (RepeatWhileBusy(),)
