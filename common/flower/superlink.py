"""Flower's SuperLink, whose Control API serves only the operator. By itself it serves every user of its machine."""

import hmac
import os
from dataclasses import dataclass

from flwr.superlink import extensions
from flwr.superlink.cli.flower_superlink import flower_superlink
from starlette.middleware import Middleware
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fedshift.common.flower.control import TOKEN_HEADER, TOKEN_VARIABLE

_GUARDED_BY_FLOWER = ("/v1/fleet/", "/v1/runtime/")  # by the nodes' keys, and by the SuperExec's secret and tokens


@dataclass
class _OperatorOnly:
    app: ASGIApp
    token: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_allowed = (
            scope["type"] == "lifespan" or scope["path"].startswith(_GUARDED_BY_FLOWER) or self._has_the_token(scope)
        )
        await (self.app if is_allowed else Response(status_code=403))(scope, receive, send)

    def _has_the_token(self, scope: Scope) -> bool:
        return hmac.compare_digest(HTTPConnection(scope).headers.get(TOKEN_HEADER, "").encode(), self.token.encode())


def main() -> None:
    guard = Middleware(_OperatorOnly, token=os.environ.pop(TOKEN_VARIABLE))
    extensions.get_middleware = lambda: (guard,)
    flower_superlink()


if __name__ == "__main__":
    main()
