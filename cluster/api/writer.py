"""How a route writes its replies, whole or as server-sent events."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from time import time
from typing import Literal

from pydantic_core import to_json

from cluster.generation.response import Delta, ResponseBuilder
from cluster.text.parts import Part, merged
from cluster.validation import Json


@dataclass(frozen=True, slots=True)
class Usage:
    """A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int


class Writer(ABC):
    """Call `whole` once the replies have ended, or else `opening`, `events` for each delta, and `closing`."""

    operation = "chat"
    """As OpenTelemetry names it."""
    id_prefix: str
    names_events = True
    """Whether each event is sent under its type."""
    ending = b""

    def __init__(self, model: str, replies: list[ResponseBuilder]) -> None:
        self.model, self.replies = model, replies
        self.id = f"{self.id_prefix}{replies[0].request.id}"
        self.created = int(time())

    @property
    def usage(self) -> Usage:
        firsts = [reply for reply in self.replies if reply.leader is None]
        return Usage(
            prompt_tokens=sum(len(reply.request.prompt) for reply in firsts),
            cached_tokens=sum(reply.cached_tokens for reply in firsts),
            output_tokens=sum(len(reply.tokens) for reply in self.replies),
            reasoning_tokens=sum(reply.reasoning_tokens for reply in self.replies),
        )

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def opening(self) -> Iterable[Json]: ...

    @abstractmethod
    def events(self, index: int, delta: Delta) -> Iterable[Json]: ...

    @abstractmethod
    def closing(self) -> Iterable[Json]: ...

    @abstractmethod
    def failure(self, error: Exception) -> Iterable[Json]:
        """In place of `closing`."""

    def heartbeat(self) -> Iterable[Json]:
        """With no event, a comment is sent."""
        return ()

    def is_laborious(self, index: int, delta: Delta) -> bool:
        """Whether writing this delta would hold up other streams."""
        return len(delta.tokens) > 256

    def framed(self, events: Iterable[Json]) -> bytes:
        if self.names_events:
            return b"".join(b"event: %s\ndata: %s\n\n" % (e["type"].encode(), encoded(e)) for e in events)
        return b"".join(b"data: %s\n\n" % encoded(event) for event in events)


def encoded(data: Json) -> bytes:
    """In ASCII, since some clients split a stream at Unicode's other line breaks too."""
    return to_json(data, ensure_ascii=True, inf_nan_mode="null")


class Blocks:
    """Follows one reply, for the APIs that announce where each block begins and ends."""

    def __init__(self) -> None:
        self.is_cut = False
        """Whether the block now ending is the one that the reply's limit cut short."""
        self._open: list[Part] = []

    def follow(self, delta: Delta) -> Iterator[tuple[Literal["begin", "extend", "end"], Part]]:
        """An end comes with the whole block."""
        for part in delta.parts:
            if part.begins:
                yield from self._end()
                yield "begin", part
            self._open.append(part)
            if part.text:
                yield "extend", part
        if delta.finish:
            self.is_cut = delta.finish == "length"
            yield from self._end()

    def _end(self) -> Iterator[tuple[Literal["end"], Part]]:
        parts, self._open = self._open, []
        for block in merged(parts):
            yield "end", block
