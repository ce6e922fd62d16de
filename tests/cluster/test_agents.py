"""Tools, reasoning and structured output on each API, through the SDKs, with Qwen3's template."""

from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.families import CLOCK, WEATHER
from tests.support.round_trips import QUESTION, RESULT, ROUND_TRIPS
from tests.support.scripted import answer, last_prompt, refusal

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
        "tools": [{"name": each["name"], "input_schema": each.get("parameters", {})} for each in FUNCTIONS],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    },
}


def post(qwen, route, **fields):
    return answer(qwen, route, **BODIES[route] | fields)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ROUND_TRIPS)
def test_two_calls_with_reasoning_go_out_and_come_back(qwen, api, stream):
    qwen.r0.script, client = CALLS, qwen.anthropic if api == "messages" else qwen.client
    calls, text = ROUND_TRIPS[api](
        client, "tiny", stream, False, lambda: setattr(qwen.r0, "script", "Warm é.")
    )
    assert (calls, text) == ([("get_weather", {"city": "  Paris"}), ("get_time", {})], "Warm é.")
    assert f"assistant\n{CALLS}<|im_end|>" in last_prompt(qwen) and last_prompt(qwen).count(RESULT) == 2


@pytest.mark.parametrize("limit", [200, 36])
def test_every_reply_and_event_has_the_fields_that_the_sdks_types_require(qwen, limit):
    qwen.r0.script = CALLS
    for route, whole, event in [
        ("chat/completions", ChatCompletion, ChatCompletionChunk),
        ("responses", Response, ResponseStreamEvent),
        ("messages", Message, RawMessageStreamEvent),
    ]:
        whole.model_validate(post(qwen, route, max_tokens=limit))
        events = post(qwen, route, max_tokens=limit, stream=True)
        assert len(pydantic.TypeAdapter(list[event]).validate_python(events)) > 8


def test_reasoning_has_both_names_and_is_counted(qwen):
    qwen.r0.script = CALLS
    whole, chunks = post(qwen, "chat/completions"), post(qwen, "chat/completions", stream=True)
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
    thought = len(qwen.text_processor.tokenizer.encode("<think>\nTwo things.\n</think>"))
    assert whole["usage"]["completion_tokens_details"]["reasoning_tokens"] == thought
    assert post(qwen, "responses")["usage"]["output_tokens_details"]["reasoning_tokens"] == thought


def test_a_call_that_is_cut_short_is_never_reported_as_whole(qwen):
    qwen.r0.script = CALLS
    limit = len(qwen.text_processor.tokenizer.encode(CALLS[: CALLS.index("Paris")]))
    (choice,) = post(qwen, "chat/completions", max_tokens=limit)["choices"]
    assert choice["finish_reason"] == "length"
    assert choice["message"]["tool_calls"][0]["function"]["arguments"].startswith('{"city": "')
    response = post(qwen, "responses", max_output_tokens=limit, stream=True)[-1]
    assert (response["type"], response["response"]["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )
    assert [item["status"] for item in response["response"]["output"]] == [
        "completed",
        "completed",
        "incomplete",
    ]
    message = post(qwen, "messages", max_tokens=limit)
    assert (message["stop_reason"], [block["type"] for block in message["content"]]) == (
        "max_tokens",
        ["thinking", "text", "text"],
    )


class Mill(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=8)
    kind: Literal["water", "wind"]
    grinds: bool


@pytest.mark.parametrize("effort", ["none", "high"])
def test_the_sdks_parse_structured_output_with_thinking_on_and_off(qwen, effort):
    # Random weights would think for ever, so they are pushed to open a thought and to close it.
    opener, closer = qwen.text_processor.tokenizer.encode("<think></think>")
    lure = {"logit_bias": {opener: 50, closer: 100}, "frequency_penalty": 2}
    ask = {"model": "tiny", "extra_body": lure}
    chat = qwen.client.chat.completions.parse(
        **ask, messages=[QUESTION], response_format=Mill, reasoning_effort=effort
    )
    assert isinstance(chat.choices[0].message.parsed, Mill)
    assert bool(chat.usage.completion_tokens_details.reasoning_tokens) == (effort == "high")
    with qwen.client.responses.stream(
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
    message = qwen.anthropic.messages.create(
        **ask, messages=[QUESTION], max_tokens=200, output_config=form, thinking=thinking
    )
    assert Mill.model_validate_json(message.content[-1].text)


def test_responses_takes_what_codex_sends(qwen):
    qwen.r0.script = '<tool_call>\n{"name": "files__read", "arguments": {}}\n</tool_call>'
    text = [{"type": "input_text", "text": "Word1"}]
    items = [
        {"type": "message", "role": "developer", "content": text},
        {"role": "user", "content": "Word2"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Word3"}], "content": None},
        {"type": "custom_tool_call", "call_id": "a", "name": "apply_patch", "input": "Word4"},
        {
            "type": "custom_tool_call_output",
            "call_id": "a",
            "output": [{"type": "input_text", "text": "Word5"}],
        },
    ]
    tools = [
        {"type": "custom", "name": "apply_patch", "format": {"type": "text"}},
        {"type": "web_search"},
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
        qwen,
        "responses",
        input=items,
        tools=tools,
        instructions="Word0",
        parallel_tool_calls=False,
        **extras,
    )
    assert [(item["namespace"], item["name"]) for item in reply["output"]] == [("files", "read")]
    places = [last_prompt(qwen).index(f"Word{n}") for n in range(6)]
    assert places == sorted(places)
    counted = qwen.client.responses.input_tokens.count(
        model="tiny", input=items, tools=tools, instructions="Word0"
    )
    assert counted.input_tokens == reply["usage"]["input_tokens"]


def test_claude_codes_billing_line_does_not_spoil_the_prefix(qwen):
    def ask(nonce):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};"},
            {"type": "text", "text": "Be brief. " * 40, "cache_control": {"type": "ephemeral"}},
        ]
        tools = [{"type": "web_search_20250305", "name": "web_search"}, {"name": "get_time"}]
        return {"model": "claude-haiku-4-5", "system": system, "messages": [QUESTION], "tools": tools}

    first = qwen.anthropic.messages.create(**ask("a1"), max_tokens=1)
    with qwen.anthropic.messages.stream(**ask("b2"), max_tokens=1) as events:
        usage = events.get_final_message().usage
    assert first.model == "tiny" and usage.input_tokens <= 16
    counted = qwen.anthropic.messages.count_tokens(**ask("c3")).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == first.usage.input_tokens == counted


def test_messages_continues_the_assistants_text_and_names_its_stop_sequence(qwen):
    qwen.r0.script = " two three four"
    turns = [QUESTION, {"role": "assistant", "content": "One"}]
    reply = qwen.anthropic.messages.create(
        model="tiny", messages=turns, max_tokens=50, stop_sequences=["x", " fo"]
    )
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        " two three",
        "stop_sequence",
        " fo",
    )
    assert last_prompt(qwen).endswith("</think>\n\nOne")


def test_messages_has_anthropics_errors_and_models(qwen):
    def refusal(content):
        with pytest.raises(anthropic.BadRequestError) as raised:
            qwen.anthropic.messages.create(
                model="tiny", max_tokens=9, messages=[{"role": "user", "content": content}]
            )
        assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
            "error",
            "invalid_request_error",
        )
        return raised.value.body["error"]["message"]

    assert refusal("a " * 3000).startswith("prompt is too long")
    assert "image" in refusal([{"type": "image", "source": {}}])
    assert [(model.id, model.max_input_tokens) for model in qwen.anthropic.models.list()] == [("tiny", 2048)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_to_submit_a_request_ends_it_with_an_error(qwen, monkeypatch, stream):
    monkeypatch.setattr(qwen.gateway, "submit", lambda *arguments: 1 / 0)
    message = refusal(qwen, "chat/completions", status=500, messages=[QUESTION], stream=stream)
    assert message == "the server failed; its log says why"
