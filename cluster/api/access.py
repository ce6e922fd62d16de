"""Lets through only requests that carry one of the API keys."""

from collections.abc import Sequence
from hashlib import sha256
from hmac import compare_digest

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.api.errors import error_response, route_of

KEY_NUMBER = "headrace.key_number"
"""Where a request's scope says which key it carried."""


class RequireKey:
    """It runs before routing and before the body is read, so no route can be left out by mistake."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        # Digests have one length, so not even a key's length shows in the time taken.
        self._digests = [sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and route_of(scope) != "/health":
            offered = [sha256(key).digest() for key in _offered_keys(scope)]
            matches = [
                n for n, known in enumerate(self._digests) for each in offered if compare_digest(each, known)
            ]
            if not matches:
                problem = (
                    "is not valid" if offered else "is missing; send it as a Bearer token or in x-api-key"
                )
                refusal = HTTPException(401, f"the API key {problem}", {"WWW-Authenticate": "Bearer"})
                await error_response(scope, refusal)(scope, receive, send)
                return
            scope[KEY_NUMBER] = matches[0]
        await self._app(scope, receive, send)


def _offered_keys(scope: Scope) -> list[bytes]:
    headers = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    keys = token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
    return [key.strip() for key in keys if key]
