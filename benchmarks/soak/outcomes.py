"""Checks how each request ended, and counts the outcomes."""

import json
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.soak.clients import ClientRequest, Disconnect, Response, Result
from benchmarks.soak.parsing import BrokenResponse, ErrorEvent, Generation, parse_generation
from benchmarks.soak.request_mix import Mill, RequestTemplate


@dataclass(slots=True)
class Outcomes:
    expected: dict[RequestTemplate, Generation] = field(default_factory=dict)
    """The first generation for each template, which every later one must equal."""
    counts: Counter[str] = field(default_factory=Counter)
    """The number of requests with each outcome. The keys appear in the report."""
    num_complete_choices: int = 0
    faults: list[str] = field(default_factory=list)

    def add(self, request: ClientRequest, result: Result) -> str:
        """Records a request, and returns its outcome. "whole" means a complete and correct response."""
        try:
            outcome = self._classify(request, result)
        # The last three come from a body that is not JSON, or not in its API's shape.
        except (BrokenResponse, ValueError, LookupError, TypeError) as error:
            outcome = "broken"
            self.faults.append(f"Request {request.serial} ({_describe(request)}): {error!r:.600}")
        self.counts[outcome] += 1
        return outcome

    def _classify(self, request: ClientRequest, result: Result) -> str:
        if isinstance(result, Exception):
            raise BrokenResponse(f"the connection failed with {result!r}")
        if isinstance(result, Disconnect):
            return f"left: {result.stage}"

        template = request.template
        if result.status != 200 or template.expected_status != 200:
            return _classify_error(template, result)

        try:
            generation = parse_generation(template.api, result.body, request.stream)
        except ErrorEvent as event:
            if event.is_overload:
                return "overloaded"
            raise BrokenResponse(f"an error event says: {event}") from None

        self.num_complete_choices += len(generation.choices)
        _check_against_request(template, generation)
        expected = self.expected.setdefault(template, generation)
        if generation != expected:
            raise BrokenResponse(f"{generation} differs from the undisturbed {expected}")
        return "whole"


def _describe(request: ClientRequest) -> str:
    description = f"{request.template.api}, {request.template.feature}, {request.behaviour}"
    if request.stream:
        description += ", streamed"
    return description


def _classify_error(template: RequestTemplate, response: Response) -> str:
    """Accepts only the expected 4xx or a 429. One replica always survives, so even a 503 is a fault."""
    expected_status = template.expected_status
    is_overload = expected_status == 200 and response.status == 429
    if response.status != expected_status and not is_overload:
        raise BrokenResponse(
            f"the status is {response.status}, not {expected_status}: {response.body!r:.300}"
        )

    data = json.loads(response.body)
    has_message_and_type = data["error"]["message"] and data["error"]["type"]
    has_anthropic_shape = data.get("type") == "error"
    needs_anthropic_shape = template.api == "messages"
    if not has_message_and_type or has_anthropic_shape != needs_anthropic_shape:
        raise BrokenResponse(f"the error is not in its API's shape: {data}")

    if not is_overload:
        return "refused as bad"
    if int(response.headers["Retry-After"]) < 1:
        raise BrokenResponse("Retry-After asks for no wait")
    return "overloaded"


def _check_against_request(template: RequestTemplate, generation: Generation) -> None:
    body = template.body
    assert isinstance(body, dict)
    num_tokens = generation.num_output_tokens
    choice = generation.choices[0]

    if template.feature == "endless":
        raise BrokenResponse("it ended before its client could hang up")
    choice_indices = sorted(generation.choices)
    if choice_indices != list(range(body.get("n", 1))):
        raise BrokenResponse(f"it has the choices {choice_indices}")
    if body.get("ignore_eos") and num_tokens != body["max_tokens"]:
        raise BrokenResponse(f"it has {num_tokens} tokens")

    if template.feature == "logprobs" and len(choice.logprob_tokens) != num_tokens:
        raise BrokenResponse(f"{len(choice.logprob_tokens)} of its {num_tokens} tokens have logprobs")
    if template.feature == "schema":
        Mill.model_validate_json(choice.text)
    if template.feature == "tool":
        Mill.model_validate_json(choice.tool_arguments)
