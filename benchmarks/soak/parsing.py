"""Parses the responses of all four APIs, streamed or not, into one form.

It shares no code with the server, so that a mistake there cannot cancel out here.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field

from benchmarks.soak.request_mix import Api
from cluster.validation import Json


class BrokenResponse(Exception):
    """The response is neither complete nor a clear error."""


class ErrorEvent(Exception):
    """The stream ended with its API's error event."""

    def __init__(self, error: Json) -> None:
        super().__init__(error["message"])
        overload_names = ("rate_limit_error", "rate_limit_exceeded")
        self.is_overload = error.get("type") in overload_names or error.get("code") in overload_names


@dataclass(slots=True)
class Choice:
    text: str = ""
    tool_arguments: str = ""
    logprob_tokens: list[str] = field(default_factory=list)
    """The tokens that came with logprobs."""
    finish_reason: str | None = None


@dataclass(slots=True)
class Generation:
    choices: defaultdict[int, Choice] = field(default_factory=lambda: defaultdict(Choice))
    num_output_tokens: int | None = None


def parse_generation(api: Api, body: bytes, stream: bool) -> Generation:
    """Parses the body of a response whose status is 200."""
    if stream:
        generation = _parse_stream(api, body)
    elif api == "messages":
        generation = _parse_message(json.loads(body))
    elif api == "responses":
        generation = _parse_response(json.loads(body))
    else:
        generation = _parse_completion_chunks([json.loads(body)])

    choices = generation.choices.values()
    if not generation.num_output_tokens or not choices or not all(choice.finish_reason for choice in choices):
        raise BrokenResponse("the response lacks its usage, or a choice its finish reason")

    # The Messages API returns arguments as an object, without their spacing. So they are
    # all given the same spacing.
    for choice in choices:
        if choice.tool_arguments:
            choice.tool_arguments = json.dumps(json.loads(choice.tool_arguments))
    return generation


def _parse_stream(api: Api, body: bytes) -> Generation:
    if not body.endswith(b"\n\n"):
        raise BrokenResponse("the stream ends within an event")
    payloads = [line.removeprefix(b"data: ") for line in body.splitlines() if line.startswith(b"data: ")]
    if api in ("completions", "chat/completions"):
        last_payload = payloads.pop()
        if last_payload != b"[DONE]":
            raise BrokenResponse("the stream lacks [DONE]")

    events = [json.loads(payload) for payload in payloads]
    if api == "messages":
        return _parse_message_events(events)
    if api == "responses":
        return _parse_response_events(events)
    return _parse_completion_chunks(events)


def _parse_completion_chunks(chunks: list[Json]) -> Generation:
    """Parses Completions or Chat Completions. An unstreamed response reads like a single chunk."""
    generation = Generation()
    for chunk in chunks:
        if "error" in chunk:
            raise ErrorEvent(chunk["error"])
        for choice_data in chunk["choices"]:
            _extend_choice(generation.choices[choice_data["index"]], choice_data)
        if "usage" in chunk:
            generation.num_output_tokens = chunk["usage"]["completion_tokens"]
    return generation


def _extend_choice(choice: Choice, data: Json) -> None:
    if choice.finish_reason:
        raise BrokenResponse("a choice goes on after its finish reason")
    choice.finish_reason = data["finish_reason"]

    message = data.get("message") or data.get("delta") or {}
    choice.text += data.get("text") or message.get("content") or ""
    for call in message.get("tool_calls", ()):
        choice.tool_arguments += call["function"]["arguments"]

    logprobs = data["logprobs"] or {}
    if logprobs.get("tokens"):
        choice.logprob_tokens += logprobs["tokens"]
    else:
        choice.logprob_tokens += [entry["token"] for entry in logprobs.get("content", ())]


def _parse_message(message: Json) -> Generation:
    generation = Generation(num_output_tokens=message["usage"]["output_tokens"])
    choice = generation.choices[0]
    choice.finish_reason = message["stop_reason"]
    for block in message["content"]:
        choice.text += block.get("text", "")
        if block["type"] == "tool_use":
            choice.tool_arguments += json.dumps(block["input"])
    return generation


def _parse_message_events(events: list[Json]) -> Generation:
    if events[-1]["type"] == "error":
        raise ErrorEvent(events[-1]["error"])
    if events[0]["type"] != "message_start" or events[-1]["type"] != "message_stop":
        raise BrokenResponse("the stream lacks message_start or message_stop")

    generation = Generation()
    choice = generation.choices[0]
    for event in events:
        if event["type"] == "content_block_delta":
            choice.text += event["delta"].get("text", "")
            choice.tool_arguments += event["delta"].get("partial_json", "")
        elif event["type"] == "message_delta":
            choice.finish_reason = event["delta"]["stop_reason"]
            generation.num_output_tokens = event["usage"]["output_tokens"]
    return generation


def _parse_response(response: Json) -> Generation:
    generation = Generation(num_output_tokens=response["usage"]["output_tokens"])
    choice = generation.choices[0]
    choice.finish_reason = response["status"]
    for item in response["output"]:
        choice.text += "".join(part["text"] for part in item.get("content", ()))
        choice.tool_arguments += item.get("arguments", "")
    return generation


def _parse_response_events(events: list[Json]) -> Generation:
    sequence_numbers = [event["sequence_number"] for event in events]
    if sequence_numbers != list(range(len(events))):
        raise BrokenResponse("the stream's sequence numbers have a gap")

    last_event = events[-1]
    if last_event["type"] == "response.failed":
        raise ErrorEvent(last_event["response"]["error"])
    if last_event["type"] not in ("response.completed", "response.incomplete"):
        raise BrokenResponse("the stream lacks its last event")

    generation = _parse_response(last_event["response"])
    choice = generation.choices[0]
    streamed_text = "".join(event.get("delta", "") for event in events)
    if streamed_text != choice.text + choice.tool_arguments:
        raise BrokenResponse("the deltas do not add up to the response")
    return generation
