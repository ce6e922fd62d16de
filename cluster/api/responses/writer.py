"""Formats generated output as a Responses object, or as the typed events that build one."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from time import time

from cluster.api.errors import describe_error
from cluster.api.responses.tools import ClientTool
from cluster.api.writer import BlockStage, BlockTracker, ResponseWriter
from cluster.chat.conversation import CUSTOM_TOOL_PARAMETER
from cluster.generation.response import Delta, ResponseBuilder
from cluster.text.parts import Call, Part
from cluster.validation import Json, parse_json_object

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXT_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}
_ERROR_CODES = {429: "rate_limit_exceeded"}


class ResponsesWriter(ResponseWriter):
    id_prefix = "resp_"

    def __init__(
        self,
        model: str,
        response: ResponseBuilder,
        echoed_fields: Json,
        client_tools: Mapping[str, ClientTool],
    ) -> None:
        """`client_tools` is keyed by the names that the model knows."""
        super().__init__(model, [response])
        self._response = response
        self._echoed_fields = echoed_fields
        self._client_tools = client_tools
        self._block_tracker = BlockTracker()
        self._sequence_numbers = count()
        self._output: list[Json] = []

    def full_response(self) -> Json:
        # Generating the events also builds the output items.
        for _ in self.delta_events(0, self._response.whole):
            pass
        return self._final_response_object()

    def start_events(self) -> Iterable[Json]:
        return [
            self._event("created", response=self._response_object("in_progress")),
            *self.heartbeat_events(),
        ]

    def heartbeat_events(self) -> Iterable[Json]:
        """Returns a real event, because the idle timers of this API's clients ignore comments."""
        return [self._event("in_progress", response=self._response_object("in_progress"))]

    def delta_events(self, index: int, delta: Delta) -> Iterator[Json]:
        for stage, part in self._block_tracker.advance(delta):
            output_index = len(self._output)
            if stage == "start":
                item = self._item(part, "in_progress", text="")
                yield self._event("output_item.added", output_index=output_index, item=item)
            if part.call is None:
                yield from self._text_events(stage, part)
            else:
                yield from self._call_events(stage, part, part.call)
            if stage == "end":
                status = "incomplete" if self._block_tracker.is_truncated else "completed"
                item = self._item(part, status, part.text)
                self._output.append(item)
                yield self._event("output_item.done", output_index=output_index, item=item)

    def end_events(self) -> Iterable[Json]:
        response = self._final_response_object()
        return [self._event(response["status"], response=response)]

    def error_events(self, error: Exception) -> Iterable[Json]:
        info = describe_error(error)
        default_code = "invalid_prompt" if info.status < 500 else "server_error"
        code = _ERROR_CODES.get(info.status, default_code)
        response = self._response_object("failed") | {"error": {"code": code, "message": info.message}}
        return [self._event("failed", response=response)]

    def _text_events(self, stage: BlockStage, part: Part) -> Iterator[Json]:
        location = self._item_location(part) | {"content_index": 0}
        text_type = _TEXT_TYPES[part.kind]
        logprobs: Json = {"logprobs": []} if part.kind == "text" else {}
        if stage == "start":
            yield self._event("content_part.added", **location, part=_content_part(part, ""))
        elif stage == "delta":
            yield self._event(f"{text_type}.delta", **location, **logprobs, delta=part.text)
        else:
            yield self._event(f"{text_type}.done", **location, **logprobs, text=part.text)
            yield self._event("content_part.done", **location, part=_content_part(part, part.text))

    def _call_events(self, stage: BlockStage, part: Part, call: Call) -> Iterator[Json]:
        location = self._item_location(part)
        client_tool = self._client_tools.get(call.name)
        tool_type = client_tool.tool.type if client_tool else "function"
        if tool_type == "function" and stage == "delta":
            yield self._event("function_call_arguments.delta", **location, delta=part.text)
        elif tool_type == "function" and stage == "end":
            name = client_tool.unqualified_name if client_tool else call.name
            yield self._event("function_call_arguments.done", **location, name=name, arguments=part.text)
        elif tool_type == "custom" and stage == "end":
            # The input is known only once the JSON around it is complete.
            text = _custom_input(part.text)
            yield self._event("custom_tool_call_input.delta", **location, delta=text)
            yield self._event("custom_tool_call_input.done", **location, input=text)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}

    def _item_location(self, part: Part) -> Json:
        return {"item_id": self._item_id(part), "output_index": len(self._output)}

    def _item_id(self, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self._response.request.id}_{len(self._output)}"

    def _item(self, part: Part, status: str, text: str) -> Json:
        item: Json = {"id": self._item_id(part), "status": status}
        if part.call is not None:
            return item | self._call_fields(part.call, text)
        item["content"] = [] if status == "in_progress" else [_content_part(part, text)]
        if part.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        return item | {"type": "reasoning", "summary": []}

    def _call_fields(self, call: Call, arguments: str) -> Json:
        client_tool = self._client_tools.get(call.name)
        if client_tool and client_tool.tool.type == "tool_search":
            parsed_arguments = parse_json_object(arguments) or {}
            return {
                "type": "tool_search_call",
                "call_id": call.id,
                "execution": "client",
                "arguments": parsed_arguments,
            }
        fields = {"call_id": call.id, "name": client_tool.unqualified_name if client_tool else call.name}
        if client_tool and client_tool.namespace:
            fields["namespace"] = client_tool.namespace
        if client_tool and client_tool.tool.type == "custom":
            return fields | {"type": "custom_tool_call", "input": _custom_input(arguments)}
        return fields | {"type": "function_call", "arguments": arguments}

    def _response_object(self, status: str) -> Json:
        sampling = self._response.request.sampling
        return self._echoed_fields | {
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

    def _final_response_object(self) -> Json:
        usage = self.usage
        status = "completed" if self._response.finish == "stop" else "incomplete"
        return self._response_object(status) | {
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
            }
        }


def _content_part(part: Part, text: str) -> Json:
    content: Json = {"type": _TEXT_TYPES[part.kind], "text": text}
    if part.kind == "text":
        content |= {"annotations": [], "logprobs": []}
    return content


def _custom_input(arguments: str) -> str:
    """Returns a custom tool's input. Malformed arguments are passed on, for the tool to report."""
    text = (parse_json_object(arguments) or {}).get(CUSTOM_TOOL_PARAMETER)
    return text if isinstance(text, str) else arguments
