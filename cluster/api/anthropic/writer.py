"""Formats generated output as an Anthropic message, or as the events that build one."""

from collections.abc import Iterable, Iterator

from cluster.api.errors import anthropic_error
from cluster.api.writer import BlockStage, BlockTracker, ResponseWriter
from cluster.generation.response import Delta, ResponseBuilder
from cluster.text.parts import Call
from cluster.validation import Json, parse_json_object


class MessagesWriter(ResponseWriter):
    """Sends a call only when it is finished, because its input must be a JSON object.

    A call whose arguments are not an object is sent as text.
    """

    id_prefix = "msg_"

    def __init__(self, model: str, response: ResponseBuilder) -> None:
        super().__init__(model, [response])
        self._response = response
        self._block_tracker = BlockTracker()
        self._finished_blocks: list[Json] = []

    def full_response(self) -> Json:
        # Generating the events also builds the blocks.
        for _ in self.delta_events(0, self._response.whole):
            pass
        return self._message(self._finished_blocks) | self._stop_fields()

    def start_events(self) -> Iterable[Json]:
        return [{"type": "message_start", "message": self._message([])}]

    def heartbeat_events(self) -> Iterable[Json]:
        return [{"type": "ping"}]

    def delta_events(self, index: int, delta: Delta) -> Iterator[Json]:
        for stage, part in self._block_tracker.advance(delta):
            if part.kind == "text":
                yield self._text_event(stage, part.text)
            elif part.kind == "reasoning":
                yield from self._thinking_events(stage, part.text)
            elif stage == "end" and part.call is not None:
                yield from self._call_events(part.call, part.text)

    def end_events(self) -> Iterable[Json]:
        return [
            {"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage()},
            {"type": "message_stop"},
        ]

    def error_events(self, error: Exception) -> Iterable[Json]:
        return [anthropic_error(error)]

    def _text_event(self, stage: BlockStage, text: str) -> Json:
        if stage == "start":
            return self._block_event("start", content_block={"type": "text", "text": ""})
        if stage == "delta":
            return self._block_event("delta", delta={"type": "text_delta", "text": text})
        return self._stop_block({"type": "text", "text": text})

    def _thinking_events(self, stage: BlockStage, text: str) -> Iterator[Json]:
        if stage == "start":
            yield self._block_event(
                "start", content_block={"type": "thinking", "thinking": "", "signature": ""}
            )
        elif stage == "delta":
            yield self._block_event("delta", delta={"type": "thinking_delta", "thinking": text})
        else:
            # Clients drop thinking that has no signature. Nothing ever verifies this one.
            yield self._block_event("delta", delta={"type": "signature_delta", "signature": self.id})
            yield self._stop_block({"type": "thinking", "thinking": text, "signature": self.id})

    def _call_events(self, call: Call, arguments_json: str) -> Iterator[Json]:
        """Yields all the events of a finished call."""
        arguments = parse_json_object(arguments_json)
        if arguments is None:
            text = f"{call.name}({arguments_json})"
            yield self._text_event("start", text)
            yield self._text_event("delta", text)
            yield self._text_event("end", text)
            return

        block = {"type": "tool_use", "id": call.id, "name": call.name}
        yield self._block_event("start", content_block=block | {"input": {}})
        yield self._block_event("delta", delta={"type": "input_json_delta", "partial_json": arguments_json})
        yield self._stop_block(block | {"input": arguments})

    def _block_event(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._finished_blocks), **fields}

    def _stop_block(self, block: Json) -> Json:
        event = self._block_event("stop")
        self._finished_blocks.append(block)
        return event

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop_fields(self) -> Json:
        stop_sequence = self._response.parts.stop
        if self._response.finish == "length":
            stop_reason = "max_tokens"
        elif any(block["type"] == "tool_use" for block in self._finished_blocks):
            stop_reason = "tool_use"
            stop_sequence = None
        elif stop_sequence is not None:
            stop_reason = "stop_sequence"
        else:
            stop_reason = "end_turn"
        return {"stop_reason": stop_reason, "stop_sequence": stop_sequence}

    def _usage(self) -> Json:
        """In this API, `input_tokens` does not include the cached tokens."""
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output_tokens,
        }
