"""A streaming Chat Completions client for any OpenAI-compatible server, which times each chunk."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from time import perf_counter
from typing import Any

import aiohttp

from engine.core.errors import HeadraceError

# Fields that help a benchmark but that some servers refuse, in the order in which they
# are tried. Without `ignore_eos`, the model decides how long a response is.
_EXTRA_BODY_CANDIDATES: tuple[dict[str, Any], ...] = (
    {"ignore_eos": True, "stream_options": {"include_usage": True}},
    {"stream_options": {"include_usage": True}},
    {},
)
_CONNECT_TIMEOUT_S = 10
_READ_TIMEOUT_S = 600

Message = dict[str, str]

TextCallback = Callable[[str, bool], None]
"""Takes a piece of a response's text, and whether that piece is reasoning."""


@dataclass(slots=True)
class ChatResult:
    """What a client saw of one request."""

    status: int = 0
    """The HTTP status, or 0 if no response came."""
    error: str | None = None
    is_rejected: bool = False
    """Whether the server was overloaded. It says so with a 429, or with an error event
    if it had already begun to send heartbeats."""
    text: str = ""
    chunk_times_s: list[float] = field(default_factory=list)
    """When each chunk with text arrived, counted from the start of the request."""
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)

    @property
    def num_prompt_tokens(self) -> int:
        return int(self.usage.get("prompt_tokens", 0))

    @property
    def num_cached_tokens(self) -> int:
        details = self.usage.get("prompt_tokens_details") or {}
        return details.get("cached_tokens") or 0

    @property
    def num_output_tokens(self) -> int:
        """If the server reports no usage, each chunk counts as one token."""
        return int(self.usage.get("completion_tokens", len(self.chunk_times_s)))


class ChatClient:
    """Create it while an event loop runs, and close it with `aclose`."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            connector=aiohttp.TCPConnector(limit=0),  # 0 means no limit on connections.
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=_READ_TIMEOUT_S),
        )
        self._base_url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self.model = ""
        self.extra_body: dict[str, Any] = {}
        """Fields that are added to every request."""

    async def aclose(self) -> None:
        await self._session.close()

    async def fetch_first_model(self) -> str:
        """Returns the name of the first model that the server lists."""
        try:
            async with self._session.get(f"{self._base_url}/models", raise_for_status=True) as response:
                listing = await response.json()
                return str(listing["data"][0]["id"])
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            raise HeadraceError(f"Cannot list the models at {self._base_url}: {error}") from error

    async def negotiate_extra_body(self) -> None:
        """Sends trial requests, and sets `extra_body` to the most that the server accepts."""
        for candidate in _EXTRA_BODY_CANDIDATES:
            self.extra_body = candidate
            result = await self.chat([{"role": "user", "content": "Hello"}], max_tokens=2)
            if result.status not in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
                break
        if result.error:
            raise HeadraceError(f"A trial chat with {self._base_url} failed: {result.error}")

    async def chat(
        self, messages: list[Message], on_text: TextCallback | None = None, /, **fields: Any
    ) -> ChatResult:
        """Sends one request with `fields` in its body. A failure is returned, not raised."""
        body = {"model": self.model, "messages": messages, "stream": True} | self.extra_body | fields
        result = ChatResult()
        start_s = perf_counter()
        try:
            async with self._session.post(f"{self._base_url}/chat/completions", json=body) as response:
                result.status = response.status
                if response.status == HTTPStatus.OK:
                    await _read_stream(response, result, start_s, on_text)
                else:
                    result.is_rejected = response.status == HTTPStatus.TOO_MANY_REQUESTS
                    result.error = f"HTTP {response.status}: {await response.text():.300}"
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            result.error = str(error) or type(error).__name__
        return result


async def _read_stream(
    response: aiohttp.ClientResponse, result: ChatResult, start_s: float, on_text: TextCallback | None
) -> None:
    """Reads the response's server-sent events into `result`."""
    async for line in response.content:
        if not line.startswith(b"data:"):
            continue
        data = line.removeprefix(b"data:").strip()
        if data != b"[DONE]":
            _record_event(json.loads(data), result, perf_counter() - start_s, on_text)

    if not result.finish_reason and not result.error:
        result.error = "the stream ended without a finish reason"


def _record_event(
    event: dict[str, Any], result: ChatResult, elapsed_s: float, on_text: TextCallback | None
) -> None:
    error = event.get("error")
    if error:
        result.error = f"error event: {error!s:.300}"
        result.is_rejected = isinstance(error, dict) and error.get("code") == "overloaded"
    if event.get("usage"):
        result.usage = event["usage"]
    if not event.get("choices"):
        return

    choice = event["choices"][0]
    if choice.get("finish_reason"):
        result.finish_reason = choice["finish_reason"]

    delta = choice.get("delta") or {}
    reasoning = delta.get("reasoning") or delta.get("reasoning_content")
    text = delta.get("content") or ""
    if reasoning or text:
        result.text += text
        result.chunk_times_s.append(elapsed_s)
    if on_text and reasoning:
        on_text(str(reasoning), True)
    if on_text and text:
        on_text(text, False)
