"""Sets up Ray Serve's HTTP proxy, the process that holds the clients' connections."""

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.config import HTTP_PROTOCOLS

from cluster import limits
from cluster.api.connections import limited_protocol
from cluster.api.errors import error_response, route_of
from cluster.api.uploads import too_many_bodies
from deployments.serve.body_queue import BodyQueue, count_queued_bodies

_HEALTH_TIMEOUT_S = 5


def configure() -> list[Middleware]:
    """Each proxy calls this before it listens, if RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH names it."""
    # Serve passes no `http` option to uvicorn, so the default is replaced.
    HTTP_PROTOCOLS["auto"] = limited_protocol()  # type: ignore[assignment]
    count_queued_bodies()
    return [Middleware(BoundQueuedBodies), Middleware(HealthDeadline)]


class BoundQueuedBodies:
    """While ingresses are slow or absent, whole bodies would pile up here, before any key is checked."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # With this header, Serve would keep a request whose connection has gone, outside every limit.
        del MutableHeaders(scope=scope)["x-request-disconnect-disabled"]
        is_refused = False
        is_answered = False

        async def receive_if_it_fits() -> Message:
            nonlocal is_refused
            message = await receive()
            if BodyQueue.total_bytes + len(message.get("body", b"")) > limits.TOTAL_BODY_BYTES:
                is_refused = True
                return {"type": "http.disconnect"}  # Serve then cancels the call
            return message

        async def send_and_note(message: Message) -> None:
            nonlocal is_answered
            is_answered = True
            await send(message)

        await self._app(scope, receive_if_it_fits, send_and_note)
        if is_refused and not is_answered:
            await error_response(scope, too_many_bodies())(scope, receive, send)


class HealthDeadline:
    """Serve holds a request until an ingress can take it. /health must answer even if none ever can."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_of(scope) != "/health":
            await self._app(scope, receive, send)
            return
        # Serve then cancels the call itself, and answers 408.
        MutableHeaders(scope=scope)["x-request-timeout-seconds"] = str(_HEALTH_TIMEOUT_S)
        is_late = False

        async def send_unless_late(message: Message) -> None:
            nonlocal is_late
            if message["type"] == "http.response.start":
                is_late = message["status"] == 408
            if not is_late:
                await send(message)

        await self._app(scope, receive, send_unless_late)
        if is_late:
            error = HTTPException(503, f"no ingress answered within {_HEALTH_TIMEOUT_S} s")
            await error_response(scope, error)(scope, receive, send)
