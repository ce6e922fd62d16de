"""Tools, reasoning and structured output on each API, through the SDKs, with Qwen3's template."""

import json
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.families import CLOCK, WEATHER, save_family_model
from tests.support.http import fetch
from tests.support.in_process import serve
from tests.support.round_trips import QUESTION, RESULT, ROUND_TRIPS

CALLS = (
    "<think>\nTwo things.\n</think>\n\nOne moment.\n"
    '<tool_call>\n{"name": "get_weather", "arguments": {"city": "  Paris"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>'
)
FUNCTIONS = [WEATHER["function"], CLOCK["function"]]
BODIES = {
    "chat/completions": {"messages": [QUESTION], "tools": [WEATHER, CLOCK]},
    "responses": {"input": [QUESTION], "tools": [{"type": "function", **each} for each in FUNCTIONS]},
    "messages": {
        "messages": [QUESTION],
        "tools": FUNCTIONS,
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    },
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_family_model("qwen3", tmp_path_factory.mktemp("qwen3"))
    with serve(folder, engine={"kv_tokens": 2048, "speculation": "ngram"}) as served:
        yield served


@pytest.fixture
def served(server):
    server.r0.script = None
    return server


def last_prompt(served):
    return served.voice.codec.decode(served.r0.requests[-1].prompt)


def post(served, route, **fields):
    """The reply, or its events."""
    status, text = fetch(f"{served.url}/v1/{route}", BODIES[route] | fields)
    assert status == 200, text
    if fields.get("stream"):
        return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
    return json.loads(text)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ROUND_TRIPS)
def test_two_calls_with_reasoning_go_out_and_come_back(served, api, stream):
    served.r0.script, client = CALLS, served.anthropic if api == "messages" else served.client
    calls, answer = ROUND_TRIPS[api](
        client, "tiny", stream, False, lambda: setattr(served.r0, "script", "Warm é.")
    )
    assert (calls, answer) == ([("get_weather", {"city": "  Paris"}), ("get_time", {})], "Warm é.")
    assert f"assistant\n{CALLS}<|im_end|>" in last_prompt(served) and last_prompt(served).count(RESULT) == 2


@pytest.mark.parametrize("limit", [200, 36])
def test_every_reply_and_event_has_the_fields_that_the_sdks_types_require(served, limit):
    served.r0.script = CALLS
    for route, whole, event in [
        ("chat/completions", ChatCompletion, ChatCompletionChunk),
        ("responses", Response, ResponseStreamEvent),
        ("messages", Message, RawMessageStreamEvent),
    ]:
        whole.model_validate(post(served, route, max_tokens=limit))
        events = post(served, route, max_tokens=limit, stream=True)
        assert len(pydantic.TypeAdapter(list[event]).validate_python(events)) > 8


def test_reasoning_has_both_names_and_is_counted(served):
    served.r0.script = CALLS
    whole, chunks = post(served, "chat/completions"), post(served, "chat/completions", stream=True)
    message, deltas = whole["choices"][0]["message"], [chunk["choices"][0]["delta"] for chunk in chunks]
    for key, text in {
        "reasoning": "Two things.",
        "reasoning_content": "Two things.",
        "content": "One moment.",
    }.items():
        assert message[key] == "".join(delta.get(key, "") for delta in deltas) == text
    assert [call["index"] for delta in deltas for call in delta.get("tool_calls", ()) if "id" in call] == [
        0,
        1,
    ]
    thought = len(served.voice.codec.encode("<think>\nTwo things.\n</think>"))
    assert whole["usage"]["completion_tokens_details"]["reasoning_tokens"] == thought
    assert post(served, "responses")["usage"]["output_tokens_details"]["reasoning_tokens"] == thought


def test_a_call_that_is_cut_short_is_never_reported_as_whole(served):
    served.r0.script = CALLS
    limit = len(served.voice.codec.encode(CALLS[: CALLS.index("Paris")]))
    (choice,) = post(served, "chat/completions", max_tokens=limit)["choices"]
    assert choice["finish_reason"] == "length"
    assert choice["message"]["tool_calls"][0]["function"]["arguments"].startswith('{"city": "')
    response = post(served, "responses", max_output_tokens=limit, stream=True)[-1]
    assert (response["type"], response["response"]["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )
    assert [item["status"] for item in response["response"]["output"]] == [
        "completed",
        "completed",
        "incomplete",
    ]
    message = post(served, "messages", max_tokens=limit)
    assert (message["stop_reason"], [block["type"] for block in message["content"]]) == (
        "max_tokens",
        ["thinking", "text", "text"],
    )


class Mill(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=8)
    kind: Literal["water", "wind"]
    grinds: bool


@pytest.mark.parametrize("effort", ["none", "high"])
def test_the_sdks_parse_structured_output_with_thinking_on_and_off(served, effort):
    # Random weights would think for ever, so they are pushed to open a thought and to close it.
    opener, closer = served.voice.codec.encode("<think></think>")
    lure = {"logit_bias": {opener: 50, closer: 100}, "frequency_penalty": 2}
    ask = {"model": "tiny", "extra_body": lure}
    chat = served.client.chat.completions.parse(
        **ask, messages=[QUESTION], response_format=Mill, reasoning_effort=effort
    )
    assert isinstance(chat.choices[0].message.parsed, Mill)
    assert bool(chat.usage.completion_tokens_details.reasoning_tokens) == (effort == "high")
    with served.client.responses.stream(
        **ask, input="Go", text_format=Mill, reasoning={"effort": effort}
    ) as events:
        assert isinstance(events.get_final_response().output_parsed, Mill)
    thinking = {"type": "disabled" if effort == "none" else "adaptive"}
    form = {
        "format": {
            "type": "json_schema",
            "schema": Mill.model_json_schema() | {"additionalProperties": False},
        }
    }
    message = served.anthropic.messages.create(
        **ask, messages=[QUESTION], max_tokens=200, output_config=form, thinking=thinking
    )
    assert Mill.model_validate_json(message.content[-1].text)


def test_responses_takes_what_codex_sends(served):
    served.r0.script = '<tool_call>\n{"name": "files__read", "arguments": {}}\n</tool_call>'
    text = [{"type": "input_text", "text": "Word1"}]
    items = [
        {"type": "message", "role": "developer", "content": text},
        {"role": "user", "content": "Word2"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Word3"}], "content": None},
        {"type": "web_search_call", "status": "completed", "output": 5},
        {"type": "custom_tool_call", "call_id": "a", "name": "apply_patch", "input": "Word4"},
        {
            "type": "custom_tool_call_output",
            "call_id": "a",
            "output": [{"type": "input_text", "text": "Word5"}],
        },
    ]
    tools = [
        {"type": "custom", "name": "apply_patch", "format": {"type": "grammar"}},
        {"type": "local_shell"},
        {
            "type": "namespace",
            "name": "files",
            "description": "",
            "tools": [{"type": "function", "name": "read"}],
        },
    ]
    extras = {
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "reasoning": {"summary": "auto"},
    }
    reply = post(
        served,
        "responses",
        input=items,
        tools=tools,
        instructions="Word0",
        parallel_tool_calls=False,
        **extras,
    )
    assert [(item["namespace"], item["name"]) for item in reply["output"]] == [("files", "read")]
    places = [last_prompt(served).index(f"Word{n}") for n in range(6)]
    assert places == sorted(places)
    counted = served.client.responses.input_tokens.count(
        model="tiny", input=items, tools=tools, instructions="Word0"
    )
    assert counted.input_tokens == reply["usage"]["input_tokens"]


def test_claude_codes_billing_line_does_not_spoil_the_prefix(served):
    def ask(nonce):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};"},
            {"type": "text", "text": "Be brief. " * 40, "cache_control": {"type": "ephemeral"}},
        ]
        tools = [{"type": "web_search_20250305", "name": "web_search"}]
        return {"model": "claude-haiku-4-5", "system": system, "messages": [QUESTION], "tools": tools}

    first = served.anthropic.messages.create(**ask("a1"), max_tokens=1)
    with served.anthropic.messages.stream(**ask("b2"), max_tokens=1) as events:
        usage = events.get_final_message().usage
    assert first.model == "tiny" and usage.input_tokens <= 16
    counted = served.anthropic.messages.count_tokens(**ask("c3")).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == first.usage.input_tokens == counted


def test_messages_continues_the_assistants_text_and_names_its_stop_sequence(served):
    served.r0.script = " two three four"
    turns = [QUESTION, {"role": "assistant", "content": "One"}]
    reply = served.anthropic.messages.create(
        model="tiny", messages=turns, max_tokens=50, stop_sequences=["x", " fo"]
    )
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        " two three",
        "stop_sequence",
        " fo",
    )
    assert last_prompt(served).endswith("</think>\n\nOne")


def test_messages_has_anthropics_errors_and_models(served):
    def refusal(content):
        with pytest.raises(anthropic.BadRequestError) as raised:
            served.anthropic.messages.create(
                model="tiny", max_tokens=9, messages=[{"role": "user", "content": content}]
            )
        assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
            "error",
            "invalid_request_error",
        )
        return raised.value.body["error"]["message"]

    assert refusal("a " * 3000).startswith("prompt is too long")
    assert "image" in refusal([{"type": "image", "source": {}}])
    assert [(model.id, model.max_input_tokens) for model in served.anthropic.models.list()] == [
        ("tiny", 2048)
    ]
