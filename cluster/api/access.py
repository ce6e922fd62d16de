"""Decides who may use the API: the holders of a key or, with no key, the programs of this machine.

These run before routing and before the body is read, so no route can be left out by mistake.
"""

from collections.abc import Sequence
from hashlib import sha256
from hmac import compare_digest

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.api.errors import error_response, route_of
from cluster.settings import ApiSettings, is_loopback

TENANT = "headrace.tenant"
"""Where a request's scope names the key that it carried. The name is the same at every ingress."""


def add_access_control(app: FastAPI, settings: ApiSettings) -> None:
    """Middleware that is added later runs earlier. A browser's preflight carries no key."""
    if settings.api_key:
        app.add_middleware(RequireKey, keys=[key.get_secret_value() for key in settings.api_key])
    if settings.cors_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-ID"],
        )
    app.add_middleware(RefuseForeign, settings=settings)


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        # Digests have one length, so not even a key's length shows in the time taken.
        self._digests = [sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            offered = [sha256(key).digest() for key in _offered_keys(scope)]
            matches = [known for known in self._digests for each in offered if compare_digest(each, known)]
            if matches:
                scope[TENANT] = matches[0].hex()
            elif route_of(scope) != "/health":
                problem = (
                    "is not valid" if offered else "is missing; send it as a Bearer token or in x-api-key"
                )
                refusal = HTTPException(401, f"the API key {problem}", {"WWW-Authenticate": "Bearer"})
                await error_response(scope, refusal)(scope, receive, send)
                return
        await self._app(scope, receive, send)


def _offered_keys(scope: Scope) -> list[bytes]:
    headers = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    keys = token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
    return [key.strip() for key in keys if key]


class RefuseForeign:
    """Keeps other machines and web pages away from a server that has no key.

    A browser lets any page post to loopback, and names that page in `Origin`. A page whose own name has been
    pointed at loopback can read the response too, and that name shows in `Host`.
    """

    def __init__(self, app: ASGIApp, settings: ApiSettings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (problem := self._problem(scope)):
            await error_response(scope, HTTPException(403, problem))(scope, receive, send)
            return
        await self._app(scope, receive, send)

    def _problem(self, scope: Scope) -> str | None:
        local_address, _ = scope["server"]
        if self._settings.is_local_only and not is_loopback(local_address):
            return "the server has no API key, so it answers only on loopback"
        headers = Headers(scope=scope)
        for host in headers.getlist("host"):
            if not self._allows_host(host):
                return f"the Host {host!r:.200} is not allowed; the server's --allowed-host can add it"
        for origin in headers.getlist("origin"):
            if not self._allows_origin(origin):
                return f"the Origin {origin!r:.200} is not allowed; the server's --cors-origin can add it"
        return None

    def _allows_host(self, header: str) -> bool:
        settings = self._settings
        if not settings.is_local_only and not settings.allowed_host:
            return True
        name = _without_port(header).lower()
        return is_loopback(name) or name in settings.allowed_host

    def _allows_origin(self, origin: str) -> bool:
        settings = self._settings
        return bool(settings.api_key) or origin in settings.cors_origin or "*" in settings.cors_origin


def _without_port(host: str) -> str:
    """An IPv6 address also loses its brackets."""
    name, _, port = host.rpartition(":")
    if not port.isdigit():
        name = host
    return name.removeprefix("[").removesuffix("]")
