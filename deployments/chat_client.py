"""Streams chats from any OpenAI server, and times their chunks."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import aiohttp

from engine.core.errors import HeadraceError

# Not every server takes these. Without the first, replies are as long as the model makes them.
_EXTENSIONS: tuple[dict[str, Any], ...] = (
    {"ignore_eos": True, "stream_options": {"include_usage": True}},
    {"stream_options": {"include_usage": True}},
    {},
)
_SILENCE_S = 600

Listener = Callable[[str, bool], None]
"""Gets each piece of a reply, and whether it is reasoning."""


@dataclass(slots=True)
class Outcome:
    status: int = 0
    error: str | None = None
    text: str = ""
    chunk_times_s: list[float] = field(default_factory=list)
    """Since the request was sent, for each chunk that had text."""
    usage: dict[str, Any] = field(default_factory=dict)
    rejected: bool = False
    """For lack of room: by a 429, or by an event if heartbeats had begun."""


class ChatClient:
    """Create it on a running event loop, and close it."""

    def __init__(self, url: str, key: str | None) -> None:
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENCE_S),
        )
        self._base = url.rstrip("/").removesuffix("/v1") + "/v1"
        self.model = ""
        self.extensions: dict[str, Any] = {}

    async def aclose(self) -> None:
        await self._session.close()

    async def connect(self, model: str | None) -> None:
        """Find the model's name, and which extensions the server takes."""
        self.model = model or await self.first_model()
        for self.extensions in _EXTENSIONS:
            outcome = await self.chat([{"role": "user", "content": "Hello"}], max_tokens=2)
            if outcome.status not in (400, 422):
                break
        if outcome.error:
            raise HeadraceError(f"A trial chat with {self._base} failed: {outcome.error}")

    async def chat(
        self, messages: list[dict[str, str]], listener: Listener | None = None, /, **settings: Any
    ) -> Outcome:
        body = {"model": self.model, "messages": messages, "stream": True} | self.extensions | settings
        outcome, began_s = Outcome(), perf_counter()
        try:
            async with self._session.post(f"{self._base}/chat/completions", json=body) as response:
                outcome.status, outcome.rejected = response.status, response.status == 429
                if response.status != 200:
                    outcome.error = f"HTTP {response.status}: {await response.text():.300}"
                    return outcome
                finished = False
                async for line in response.content:
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        finished |= _take(json.loads(line[5:]), outcome, perf_counter() - began_s, listener)
                if not finished:
                    outcome.error = outcome.error or "the stream ended without a finish reason"
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            outcome.error = str(error) or type(error).__name__
        return outcome

    async def first_model(self) -> str:
        try:
            async with self._session.get(f"{self._base}/models", raise_for_status=True) as response:
                return str((await response.json())["data"][0]["id"])
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            raise HeadraceError(f"Cannot list the models at {self._base}: {error}") from error


def _take(event: dict[str, Any], outcome: Outcome, time_s: float, listener: Listener | None) -> bool:
    """Whether the event finishes the reply."""
    if event.get("error"):
        outcome.error = f"error event: {event['error']!s:.300}"
        outcome.rejected = isinstance(event["error"], dict) and event["error"].get("code") == "overloaded"
    outcome.usage = event.get("usage") or outcome.usage
    choice = (event.get("choices") or [{}])[0]
    delta = choice.get("delta") or {}
    text, reasoning = delta.get("content") or "", delta.get("reasoning") or delta.get("reasoning_content")
    if text or reasoning:
        outcome.text += text
        outcome.chunk_times_s.append(time_s)
        if listener:
            listener(text or str(reasoning), not text)
    return bool(choice.get("finish_reason"))
