"""A reply as a message's content blocks, and as the events that build them."""

from collections.abc import Iterable, Iterator

from cluster.api.errors import anthropic_error
from cluster.api.writer import Blocks, Writer
from cluster.generation.response import Delta, ResponseBuilder
from cluster.text.parts import Part
from cluster.validation import Json, json_object


class MessagesWriter(Writer):
    """A call is sent once it is whole, since its input must be an object. One that is not becomes text."""

    id_prefix = "msg_"

    def __init__(self, model: str, reply: ResponseBuilder) -> None:
        super().__init__(model, [reply])
        self._reply, self._blocks = reply, Blocks()
        self._content: list[Json] = []

    def whole(self) -> Json:
        for _ in self.events(0, self._reply.whole):
            pass
        return self._message(self._content) | self._ending()

    def opening(self) -> Iterable[Json]:
        return [{"type": "message_start", "message": self._message([])}]

    def heartbeat(self) -> Iterable[Json]:
        return [{"type": "ping"}]

    def events(self, index: int, delta: Delta) -> Iterator[Json]:
        for stage, part in self._blocks.follow(delta):
            if part.call is None:
                yield from self._prose(stage, part)
            elif stage == "end" and (arguments := json_object(part.text)) is not None:
                block = {"type": "tool_use", "id": part.call.id, "name": part.call.name}
                yield self._event("start", content_block=block | {"input": {}})
                yield self._event("delta", delta={"type": "input_json_delta", "partial_json": part.text})
                yield self._stop(block | {"input": arguments})
            elif stage == "end":
                text = Part("text", f"{part.call.name}({part.text})", begins=True)
                yield from (event for each in ("begin", "extend", "end") for event in self._prose(each, text))

    def closing(self) -> Iterable[Json]:
        return [
            {"type": "message_delta", "delta": self._ending(), "usage": self._usage()},
            {"type": "message_stop"},
        ]

    def failure(self, error: Exception) -> Iterable[Json]:
        return [anthropic_error(error)]

    def _prose(self, stage: str, part: Part) -> Iterator[Json]:
        kind = "text" if part.kind == "text" else "thinking"
        # Clients drop thinking that has no signature. Nothing checks this one.
        signed = {"signature": self.id} if kind == "thinking" else {}
        if stage == "begin":
            yield self._event("start", content_block={"type": kind, kind: "", **dict.fromkeys(signed, "")})
        elif stage == "extend":
            yield self._event("delta", delta={"type": f"{kind}_delta", kind: part.text})
        else:
            if signed:
                yield self._event("delta", delta={"type": "signature_delta", **signed})
            yield self._stop({"type": kind, kind: part.text, **signed})

    def _event(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._content), **fields}

    def _stop(self, block: Json) -> Json:
        event = self._event("stop")
        self._content.append(block)
        return event

    def _message(self, content: list[Json]) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return {
            **head,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        stop, reason = self._reply.parts.stop, "end_turn"
        if self._reply.finish == "length":
            reason = "max_tokens"
        elif any(block["type"] == "tool_use" for block in self._content):
            stop, reason = None, "tool_use"
        elif stop is not None:
            reason = "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        """Here cached tokens are not among the input's."""
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output_tokens,
        }
