"""The soak's HTTP clients, which read normally, read slowly, or disconnect at some stage."""

import asyncio
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, Literal

import aiohttp

from benchmarks.soak.request_mix import RequestTemplate, make_endless_request, make_invalid_request

Behaviour = Literal["normal", "slow", "uploading", "queued", "prefill", "decode", "unstreamed"]
"""The first two read the whole response. The others name the stage at which the client disconnects."""

_BEHAVIOUR_WEIGHTS: dict[Behaviour, int] = {
    "normal": 74,
    "slow": 6,
    "uploading": 1,
    "queued": 6,
    "prefill": 5,
    "decode": 6,
    "unstreamed": 2,
}
_INVALID_SHARE = 0.1
_STREAMED_SHARE = 0.6
_REQUEST_TIMEOUT_S = 180
_READ_BYTES = 4096
_SLOW_FIRST_READ_DELAY_S = 2
_SLOW_READ_INTERVAL_S = 0.05
_EVENTS_BEFORE_DISCONNECT = 8


@dataclass(frozen=True, slots=True)
class ClientRequest:
    """One sending of a template, and how its client behaves."""

    template: RequestTemplate
    serial: int
    stream: bool = False
    behaviour: Behaviour = "normal"
    disconnect_after_s: float | None = None
    """The client disconnects if the response's status has not arrived by this time."""


@dataclass(frozen=True, slots=True)
class Response:
    status: int
    headers: Mapping[str, str]
    body: bytes


@dataclass(frozen=True, slots=True)
class Disconnect:
    """The client disconnected on purpose."""

    stage: Behaviour


Result = Response | Disconnect | Exception
"""How a request ended. An exception means that the connection failed."""


def sample_request(random: Random, valid_templates: Sequence[RequestTemplate], serial: int) -> ClientRequest:
    (behaviour,) = random.choices(list(_BEHAVIOUR_WEIGHTS), weights=list(_BEHAVIOUR_WEIGHTS.values()))

    if behaviour in ("normal", "slow"):
        is_invalid = random.random() < _INVALID_SHARE
        template = make_invalid_request(random) if is_invalid else random.choice(valid_templates)
        return ClientRequest(template, serial, stream=random.random() < _STREAMED_SHARE, behaviour=behaviour)

    needs_long_prompt = behaviour in ("queued", "prefill")
    num_words = random.randint(1000, 2000) if needs_long_prompt else 20
    template = make_endless_request(random, num_words)
    delay_s = random.uniform(0.05, 0.5)
    disconnects_on_timer = behaviour in ("uploading", "queued", "unstreamed")
    return ClientRequest(
        template,
        serial,
        stream=behaviour != "unstreamed",
        behaviour=behaviour,
        disconnect_after_s=delay_s if disconnects_on_timer else None,
    )


class Clients:
    """Sends requests. Create it on a running event loop, and close it afterwards."""

    def __init__(self, url: str) -> None:
        self._url = url
        timeout = aiohttp.ClientTimeout(total=_REQUEST_TIMEOUT_S)
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout)
        self._slow_session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True, socket_factory=_small_buffer_socket),
            timeout=timeout,
            read_bufsize=_READ_BYTES,
        )

    async def aclose(self) -> None:
        await self._session.close()
        await self._slow_session.close()

    async def send(self, request: ClientRequest) -> Result:
        try:
            response = await self._post(request)
            if response is None:
                return Disconnect(request.behaviour)
            async with response:
                return await _read(response, request.behaviour)
        except (aiohttp.ClientError, TimeoutError) as error:
            return error

    async def _post(self, request: ClientRequest) -> aiohttp.ClientResponse | None:
        """Returns the response once its status has arrived, or None if the client disconnected first."""
        session = self._slow_session if request.behaviour == "slow" else self._session
        body = request.template.encode(request.serial, request.stream)
        data = _stall_halfway(body) if request.behaviour == "uploading" else body

        disconnect_timer = asyncio.timeout(request.disconnect_after_s)
        try:
            async with disconnect_timer:
                return await session.post(f"{self._url}/{request.template.api}", data=data)
        except TimeoutError:
            if disconnect_timer.expired():
                return None
            raise


async def _read(response: aiohttp.ClientResponse, behaviour: Behaviour) -> Response | Disconnect:
    # The server sends the status when it admits the request, which is then in prefill.
    if response.status == 200 and behaviour in ("queued", "prefill"):
        response.close()
        return Disconnect("prefill")

    if behaviour == "slow":
        await asyncio.sleep(_SLOW_FIRST_READ_DELAY_S)
    body = bytearray()
    async for piece in response.content.iter_chunked(_READ_BYTES):
        body += piece
        if behaviour == "decode" and body.count(b"data: ") > _EVENTS_BEFORE_DISCONNECT:
            response.close()
            return Disconnect("decode")
        if behaviour == "slow":
            await asyncio.sleep(_SLOW_READ_INTERVAL_S)
    return Response(response.status, response.headers, bytes(body))


def _small_buffer_socket(address_info: tuple[Any, ...]) -> socket.socket:
    """With the usual buffer, the kernel would take a whole response, however slowly it is read."""
    family, socket_type, protocol, *_ = address_info
    new_socket = socket.socket(family, socket_type, protocol)
    new_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _READ_BYTES)
    return new_socket


async def _stall_halfway(body: bytes) -> AsyncIterator[bytes]:
    """Yields the first half of the body, and then waits for ever."""
    yield body[: len(body) // 2]
    await asyncio.Event().wait()
