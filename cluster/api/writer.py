"""The base class that formats generated output as one API's response or events."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from time import time
from typing import Literal

from pydantic_core import to_json

from cluster.generation.response import Delta, ResponseBuilder
from cluster.text.parts import Part, merged
from cluster.validation import Json

BlockStage = Literal["start", "delta", "end"]

_MAX_TOKENS_ON_EVENT_LOOP = 256


@dataclass(frozen=True, slots=True)
class Usage:
    """A prompt's tokens count once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int


class ResponseWriter(ABC):
    """Formats the output of one HTTP request.

    Without streaming, call `full_response` at the end. With streaming, call `start_events`,
    then `delta_events` for each delta, and then `end_events` or `error_events`.
    """

    operation = "chat"
    """The value of OpenTelemetry's `gen_ai.operation.name`."""
    id_prefix: str
    has_event_names = True
    """Whether each server-sent event has an `event:` line with its type."""
    stream_terminator = b""

    def __init__(self, model: str, responses: list[ResponseBuilder]) -> None:
        self.model = model
        self.responses = responses
        self.id = f"{self.id_prefix}{responses[0].request.id}"
        self.created = int(time())

    @property
    def usage(self) -> Usage:
        first_choices = [response for response in self.responses if response.leader is None]
        return Usage(
            prompt_tokens=sum(len(response.request.prompt) for response in first_choices),
            cached_tokens=sum(response.cached_tokens for response in first_choices),
            output_tokens=sum(len(response.tokens) for response in self.responses),
            reasoning_tokens=sum(response.reasoning_tokens for response in self.responses),
        )

    @abstractmethod
    def full_response(self) -> Json: ...

    @abstractmethod
    def start_events(self) -> Iterable[Json]: ...

    @abstractmethod
    def delta_events(self, index: int, delta: Delta) -> Iterable[Json]: ...

    @abstractmethod
    def end_events(self) -> Iterable[Json]: ...

    @abstractmethod
    def error_events(self, error: Exception) -> Iterable[Json]: ...

    def heartbeat_events(self) -> Iterable[Json]:
        """If this returns no event, the stream sends a comment as its heartbeat."""
        return []

    def is_slow_to_write(self, index: int, delta: Delta) -> bool:
        """Returns whether formatting this delta on the event loop would stall other streams."""
        return len(delta.tokens) > _MAX_TOKENS_ON_EVENT_LOOP

    def encode_events(self, events: Iterable[Json]) -> bytes:
        lines = []
        for event in events:
            if self.has_event_names:
                lines.append(b"event: %s\n" % event["type"].encode())
            lines.append(b"data: %s\n\n" % encode_json(event))
        return b"".join(lines)


def encode_json(data: Json) -> bytes:
    """Encodes as ASCII, because some clients also split a stream at Unicode's line breaks."""
    return to_json(data, ensure_ascii=True, inf_nan_mode="null")


class BlockTracker:
    """Finds where a response's blocks start and end, for the APIs that have events for that."""

    def __init__(self) -> None:
        self.is_truncated = False
        """True if the token limit cut off the block that is now ending."""
        self._open_parts: list[Part] = []

    def advance(self, delta: Delta) -> Iterator[tuple[BlockStage, Part]]:
        """Yields each stage with its part. The part of an "end" holds the whole block."""
        for part in delta.parts:
            if part.begins:
                yield from self._end_block()
                yield "start", part
            self._open_parts.append(part)
            if part.text:
                yield "delta", part
        if delta.finish:
            self.is_truncated = delta.finish == "length"
            yield from self._end_block()

    def _end_block(self) -> Iterator[tuple[BlockStage, Part]]:
        blocks = merged(self._open_parts)
        self._open_parts = []
        for block in blocks:
            yield "end", block
