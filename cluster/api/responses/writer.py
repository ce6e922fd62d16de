"""A reply as a response's items, and as the typed events that build them."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from time import time

from cluster.api.errors import describe_error
from cluster.api.responses.tools import Offer
from cluster.api.writer import Blocks, Writer
from cluster.chat.conversation import CUSTOM_INPUT
from cluster.generation.response import Delta, ResponseBuilder
from cluster.text.parts import Call, Part
from cluster.validation import Json, json_object

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXT_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}
_ERROR_CODES = {429: "rate_limit_exceeded"}


class ResponsesWriter(Writer):
    id_prefix = "resp_"

    def __init__(self, model: str, reply: ResponseBuilder, echoed: Json, offers: Mapping[str, Offer]) -> None:
        """`offers` are by the names that the model knows."""
        super().__init__(model, [reply])
        self._reply = reply
        self._echoed = echoed
        self._offers = offers
        self._blocks = Blocks()
        self._numbers = count()
        self._output: list[Json] = []

    def whole(self) -> Json:
        for _ in self.events(0, self._reply.whole):
            pass
        return self._ended()

    def opening(self) -> Iterable[Json]:
        return [self._event("created", response=self._response("in_progress")), *self.heartbeat()]

    def heartbeat(self) -> Iterable[Json]:
        """Its clients' idle timers ignore comments."""
        return [self._event("in_progress", response=self._response("in_progress"))]

    def events(self, index: int, delta: Delta) -> Iterator[Json]:
        for stage, part in self._blocks.follow(delta):
            position = len(self._output)
            if stage == "begin":
                item = self._item(part, "in_progress", text="")
                yield self._event("output_item.added", output_index=position, item=item)
            if part.call is None:
                yield from self._prose_events(stage, part)
            else:
                yield from self._call_events(stage, part, part.call)
            if stage == "end":
                item = self._item(part, "incomplete" if self._blocks.is_cut else "completed", part.text)
                self._output.append(item)
                yield self._event("output_item.done", output_index=position, item=item)

    def closing(self) -> Iterable[Json]:
        response = self._ended()
        return [self._event(response["status"], response=response)]

    def failure(self, error: Exception) -> Iterable[Json]:
        fault = describe_error(error)
        code = _ERROR_CODES.get(fault.status, "invalid_prompt" if fault.status < 500 else "server_error")
        response = self._response("failed") | {"error": {"code": code, "message": fault.message}}
        return [self._event("failed", response=response)]

    def _prose_events(self, stage: str, part: Part) -> Iterator[Json]:
        place = self._place(part) | {"content_index": 0}
        text_type = _TEXT_TYPES[part.kind]
        logprobs: Json = {"logprobs": []} if part.kind == "text" else {}
        if stage == "begin":
            yield self._event("content_part.added", **place, part=_content(part, ""))
        elif stage == "extend":
            yield self._event(f"{text_type}.delta", **place, **logprobs, delta=part.text)
        else:
            yield self._event(f"{text_type}.done", **place, **logprobs, text=part.text)
            yield self._event("content_part.done", **place, part=_content(part, part.text))

    def _call_events(self, stage: str, part: Part, call: Call) -> Iterator[Json]:
        place = self._place(part)
        offer = self._offers.get(call.name)
        kind = offer.tool.type if offer else "function"
        if kind == "function" and stage == "extend":
            yield self._event("function_call_arguments.delta", **place, delta=part.text)
        elif kind == "function" and stage == "end":
            name = offer.own_name if offer else call.name
            yield self._event("function_call_arguments.done", **place, name=name, arguments=part.text)
        elif kind == "custom" and stage == "end":
            # The input is known only once the JSON around it is whole.
            text = _custom_input(part.text)
            yield self._event("custom_tool_call_input.delta", **place, delta=text)
            yield self._event("custom_tool_call_input.done", **place, input=text)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _place(self, part: Part) -> Json:
        return {"item_id": self._item_id(part), "output_index": len(self._output)}

    def _item_id(self, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self._reply.request.id}_{len(self._output)}"

    def _item(self, part: Part, status: str, text: str) -> Json:
        item: Json = {"id": self._item_id(part), "status": status}
        if part.call is not None:
            return item | self._call_fields(part.call, text)
        item["content"] = [] if status == "in_progress" else [_content(part, text)]
        if part.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        return item | {"type": "reasoning", "summary": []}

    def _call_fields(self, call: Call, arguments: str) -> Json:
        offer = self._offers.get(call.name)
        if offer and offer.tool.type == "tool_search":
            given = json_object(arguments) or {}
            return {"type": "tool_search_call", "call_id": call.id, "execution": "client", "arguments": given}
        fields = {"call_id": call.id, "name": offer.own_name if offer else call.name}
        if offer and offer.namespace:
            fields["namespace"] = offer.namespace
        if offer and offer.tool.type == "custom":
            return fields | {"type": "custom_tool_call", "input": _custom_input(arguments)}
        return fields | {"type": "function_call", "arguments": arguments}

    def _response(self, status: str) -> Json:
        sampling = self._reply.request.sampling
        return self._echoed | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "completed_at": int(time()) if status == "completed" else None,
            "model": self.model,
            "status": status,
            "output": list(self._output),
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "temperature": 1.0 if sampling.temperature is None else sampling.temperature,
            "top_p": 1.0 if sampling.top_p is None else sampling.top_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "top_logprobs": 0,
            "previous_response_id": None,
            "background": False,
            "service_tier": "default",
            "store": False,
            "truncation": "disabled",
            "usage": None,
        }

    def _ended(self) -> Json:
        usage = self.usage
        return self._response("completed" if self._reply.finish == "stop" else "incomplete") | {
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
            }
        }


def _content(part: Part, text: str) -> Json:
    content: Json = {"type": _TEXT_TYPES[part.kind], "text": text}
    if part.kind == "text":
        content |= {"annotations": [], "logprobs": []}
    return content


def _custom_input(arguments: str) -> str:
    """Arguments of any other form are passed on as they are, for the tool to say what is wrong."""
    text = (json_object(arguments) or {}).get(CUSTOM_INPUT)
    return text if isinstance(text, str) else arguments
