"""A reply as a response's items, and as the typed events that build them."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count

from cluster.api.errors import describe_error
from cluster.api.writer import Blocks, Writer
from cluster.generation.reply import Delta, Reply
from cluster.text.parts import Part
from cluster.validation import Json

# For each kind of part: its item's type, the prefix of that item's id, and the type of its text.
_NAMES = {
    "reasoning": ("reasoning", "rs", "reasoning_text"),
    "text": ("message", "msg", "output_text"),
    "call": ("function_call", "fc", "function_call_arguments"),
}
_ERROR_CODES = {429: "rate_limit_exceeded"}


class ResponsesWriter(Writer):
    id_prefix = "resp_"

    def __init__(
        self, model: str, reply: Reply, echoed: Json, addresses: Mapping[str, tuple[str, str | None]]
    ) -> None:
        """`addresses` has the namespace and the own name of each function that is in one."""
        super().__init__(model, [reply])
        self._reply, self._echoed, self._addresses = reply, echoed, addresses
        self._blocks, self._numbers = Blocks(), count()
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
            position, text_type = len(self._output), _NAMES[part.kind][2]
            place: Json = {"item_id": self._item_id(part), "output_index": position}
            place |= {} if part.call else {"content_index": 0}
            logprobs: Json = {"logprobs": []} if part.kind == "text" else {}
            if stage == "begin":
                yield self._event(
                    "output_item.added", output_index=position, item=self._item(part, "in_progress")
                )
                if not part.call:
                    yield self._event("content_part.added", **place, part=_content(part, ""))
            elif stage == "extend":
                yield self._event(f"{text_type}.delta", **place, **logprobs, delta=part.text)
            else:
                if part.call:
                    yield self._event(f"{text_type}.done", **place, name=part.call.name, arguments=part.text)
                else:
                    yield self._event(f"{text_type}.done", **place, **logprobs, text=part.text)
                    yield self._event("content_part.done", **place, part=_content(part, part.text))
                self._output.append(self._item(part, "incomplete" if self._blocks.is_cut else "completed"))
                yield self._event("output_item.done", output_index=position, item=self._output[-1])

    def closing(self) -> Iterable[Json]:
        response = self._ended()
        return [self._event(response["status"], response=response)]

    def failure(self, error: Exception) -> Iterable[Json]:
        fault = describe_error(error)
        code = _ERROR_CODES.get(fault.status, "invalid_prompt" if fault.status < 500 else "server_error")
        response = self._response("failed") | {"error": {"code": code, "message": fault.message}}
        return [self._event("failed", response=response)]

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_id(self, part: Part) -> str:
        return f"{_NAMES[part.kind][1]}_{self._reply.request.id}_{len(self._output)}"

    def _item(self, part: Part, status: str) -> Json:
        item = {"type": _NAMES[part.kind][0], "id": self._item_id(part), "status": status}
        has_text = status != "in_progress"
        if part.call is None:
            own: Json = {"role": "assistant"} if part.kind == "text" else {"summary": []}
            return {**item, **own, "content": [_content(part, part.text)] * has_text}
        namespace, name = self._addresses.get(part.call.name, (None, part.call.name))
        item |= {"namespace": namespace} if namespace else {}
        return {**item, "call_id": part.call.id, "name": name, "arguments": part.text * has_text}

    def _response(self, status: str) -> Json:
        sampling = self._reply.request.sampling
        return self._echoed | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "output": list(self._output),
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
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
    annotations: Json = {"annotations": []} if part.kind == "text" else {}
    return {"type": _NAMES[part.kind][2], "text": text, **annotations}
