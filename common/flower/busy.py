"""Outlasting a SuperLink whose database is locked.

A request waits five seconds for the lock and then gets status 500, which Flower does not try again. It happens on a
loaded server while several sites upload.
"""

import time

import httpx
from flwr.serverapp import Grid
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.superlink.grid import HttpGrid

_PAUSES = (0.5, 1, 2, 4)  # seconds. They come to an end, since that status can also have a cause that lasts.


class RepeatWhileBusy:
    """An interceptor for Flower's HTTP clients."""

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        for pause in _PAUSES:
            response = call_next(context)
            if response.status_code != httpx.codes.INTERNAL_SERVER_ERROR:
                return response
            response.close()
            time.sleep(pause)
        return call_next(context)


def make_patient(grid: Grid) -> None:
    if isinstance(grid, HttpGrid):
        grid._runtime_client._interceptors += (RepeatWhileBusy(),)
