"""Flower's SuperLink, whose Control API serves only the operator. By itself it serves every user of its machine."""

import hmac
import os
from collections.abc import Awaitable, Callable

from flwr.superlink import extensions
from flwr.superlink.cli.flower_superlink import flower_superlink
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import Response

from fedshift.common.flower.control import TOKEN_HEADER, TOKEN_VARIABLE

_GUARDED_BY_FLOWER = ("/v1/fleet/", "/v1/runtime/")  # by the nodes' keys, and by the SuperExec's secret and tokens


def main() -> None:
    token = os.environ.pop(TOKEN_VARIABLE).encode()

    async def guard(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        is_the_operator = hmac.compare_digest(request.headers.get(TOKEN_HEADER, "").encode(), token)
        if is_the_operator or request.scope["path"].startswith(_GUARDED_BY_FLOWER):
            return await call_next(request)
        return Response(status_code=403)

    extensions.get_middleware = lambda: (Middleware(BaseHTTPMiddleware, dispatch=guard),)
    flower_superlink()


if __name__ == "__main__":
    main()
