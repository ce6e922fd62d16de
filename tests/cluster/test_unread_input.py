"""Whatever a client sends for the model reaches it, or is refused by name."""

import pytest

from tests.support.scripted import answer, call, last_prompt, refusal

QUESTION = {"role": "user", "content": "Look"}
PNG = "data:image/png;base64,iVBORw0KGgo="
IMAGES = {
    "chat/completions": {"type": "image_url", "image_url": {"url": PNG}},
    "responses": {"type": "input_image", "image_url": PNG},
    "messages": {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="},
    },
}
ROUTES = list(IMAGES)
SCHEMA = {
    "type": "object",
    "properties": {"n": {"const": 7}},
    "required": ["n"],
    "additionalProperties": False,
}


def asking(route, *turns):
    return {"input" if route == "responses" else "messages": list(turns or [QUESTION])}


def with_result(route, parts):
    if route == "responses":
        made = {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "a", "output": parts}
    elif route == "messages":
        made = {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "read", "input": {}}],
        }
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": parts}]}
    else:
        made = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "read"}}]}
        result = {"role": "tool", "tool_call_id": "a", "content": parts}
    return asking(route, QUESTION, made, result)


@pytest.mark.parametrize("route", ROUTES)
def test_the_model_is_told_of_an_image_in_a_tools_result_and_the_users_is_refused(qwen, route):
    parts = [{"type": "text", "text": "Before"}, IMAGES[route], {"type": "text", "text": "After"}]
    answer(qwen, route, **with_result(route, parts), max_tokens=1)
    assert "Before\n[An image was left out here, because you can read only text.]\nAfter" in last_prompt(qwen)
    assert "image" in refusal(qwen, route, **asking(route, {"role": "user", "content": parts}))


@pytest.mark.parametrize("route", ROUTES)
def test_so_it_is_of_a_tools_image_that_an_agent_sends_after_the_result(qwen, route):
    body = with_result(route, "Read.")
    (turns,) = body.values()
    if route == "messages":
        turns[-1]["content"].append(IMAGES[route])
    else:
        preface = {"type": "text", "text": "Attached image(s) from tool result:"}
        turns.append({"role": "user", "content": [preface, IMAGES[route]]})
    answer(qwen, route, **body, max_tokens=1)
    assert "[An image was left out" in last_prompt(qwen)


def test_a_document_in_a_tools_result_is_read_if_it_is_text(qwen):
    parts = [
        {"type": "document", "title": "Word0", "source": {"type": "text", "data": "Word1"}},
        {
            "type": "search_result",
            "title": "Word2",
            "source": "Word3",
            "content": [{"type": "text", "text": "Word4"}],
        },
        {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBE"}},
    ]
    answer(qwen, "messages", **with_result("messages", parts), max_tokens=1)
    assert "Word0\nWord1\nWord2\nWord3\nWord4\n[A file was left out" in last_prompt(qwen)


def turn_of(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("route", "body", "name"),
    [
        ("messages", turn_of({"type": "Text", "text": "Hi"}), "Text"),
        ("messages", turn_of(IMAGES["chat/completions"]), "image_url"),
        ("messages", turn_of({"type": "text", "content": "Hi"}), "needs text"),
        ("messages", turn_of({"type": "tool_use", "name": "read"}), "tool_use"),
        ("messages", turn_of({"type": "web_search_tool_result", "content": []}), "web_search_tool_result"),
        ("messages", with_result("messages", [{"type": "json", "json": {}}]), "json"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ("messages", {"tools": [{"name": "read", "parameters": SCHEMA}]}, "input_schema"),
        (
            "messages",
            {"messages": [QUESTION, {"role": "assistant", "content": "", "tool_calls": [{}]}]},
            "tool_calls",
        ),
        (
            "responses",
            {"input": [QUESTION, {"type": "shell_call_output", "output": []}]},
            "shell_call_output",
        ),
        ("responses", {"input": [QUESTION, {"type": "compaction", "encrypted_content": "a"}]}, "compaction"),
        ("responses", {"input": [{"type": "function_call_output", "content": "Hi"}]}, "output"),
        ("responses", {"tools": [{"type": "fuction", "name": "read"}]}, "fuction"),
        (
            "responses",
            {"tools": [{"type": "local_shell"}, {"type": "function", "name": "read"}]},
            "local_shell",
        ),
        ("responses", {"tools": [{"type": "function", "function": {"name": "read"}}]}, "needs a name"),
        ("chat/completions", {"tools": [{"type": "fuction", "function": {"name": "read"}}]}, "tools[0].type"),
        (
            "chat/completions",
            {"tools": [{"function": {"name": "read", "input_schema": SCHEMA}}]},
            "input_schema",
        ),
        ("chat/completions", {"tools": [{"function": {"name": "read"}, "parameters": SCHEMA}]}, "parameters"),
        ("chat/completions", {"messages": [QUESTION, {"role": "tool", "output": "Hi"}]}, "output"),
        ("responses", {"input": [{"role": "user", "text": "Hi"}]}, "text"),
        ("messages", turn_of({"type": "tool_result", "text": "Hi"}), "in content"),
        ("chat/completions", {"messages": [QUESTION | {"images": ["iVBORw0KGgo="]}]}, "images"),
    ],
)
def test_a_block_item_or_tool_that_is_not_read_is_refused_by_name(qwen, route, body, name):
    assert name in refusal(qwen, route, **asking(route) | body)


@pytest.mark.parametrize(
    ("route", "field", "value"),
    [
        ("chat/completions", "system", "Be brief."),
        ("responses", "thinking", {"type": "enabled", "budget_tokens": 9}),
        ("chat/completions", "stop_sequences", ["a"]),
        ("chat/completions", "repeat_penalty", 1.2),
        ("responses", "messages", [QUESTION]),
        ("responses", "n", 2),
        ("messages", "instructions", "Be brief."),
        ("messages", "guided_json", SCHEMA),
        ("completions", "tools", [{"function": {"name": "read"}}]),
    ],
)
def test_a_field_of_another_api_or_server_is_refused_by_name(qwen, route, field, value):
    body = {"prompt": "Look"} if route == "completions" else asking(route)
    assert refusal(qwen, route, **body, **{field: value}).startswith(f"{field}: is not supported")


@pytest.mark.parametrize(
    ("route", "hosted", "function"),
    [
        ("messages", {"type": "web_search_20250305", "name": "web_search"}, {"name": "read"}),
        ("responses", {"type": "tool_search"}, {"type": "function", "name": "read"}),
        ("responses", {"type": "web_search"}, {"type": "function", "name": "read"}),
    ],
)
def test_a_request_whose_only_tool_is_hosted_is_refused(qwen, route, hosted, function):
    assert hosted["type"] in refusal(qwen, route, **asking(route), tools=[hosted])
    answer(qwen, route, **asking(route), tools=[hosted, function], max_tokens=1)
    assert '"name": "read"' in last_prompt(qwen)


def text_of(response):
    if "choices" in response:
        return response["choices"][0]["message"]["content"]
    if "output" in response:
        return response["output"][-1]["content"][0]["text"]
    return response["content"][-1]["text"]


@pytest.mark.parametrize("route", ["responses", "messages"])
def test_response_format_holds_on_every_api(qwen, route):
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    response = answer(
        qwen, route, **asking(route), response_format=form, reasoning_effort="none", max_tokens=90
    )
    assert "".join(text_of(response).split()) == '{"n":7}'


@pytest.mark.parametrize(
    "switch",
    [
        {"enable_thinking": False},
        {"thinking": {"type": "disabled", "budget_tokens": 0}},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
    ],
)
def test_a_chat_takes_other_servers_switches_for_thinking(qwen, switch):
    answer(qwen, "chat/completions", messages=[QUESTION], **switch, max_tokens=1)
    assert last_prompt(qwen).endswith("</think>\n\n")
    assert "reasoning_effort" in refusal(
        qwen, "chat/completions", messages=[QUESTION], **switch, reasoning_effort="low"
    )


def test_two_names_for_one_setting_must_agree(qwen):
    both = {"response_format": {"type": "json_object"}, "text": {"format": {"type": "text"}}}
    assert refusal(qwen, "responses", input="Look", **both) == "response_format: disagrees with text.format"


@pytest.mark.parametrize("has_schema", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_a_thought_is_closed_at_its_budget_and_the_answer_follows(qwen, route, has_schema):
    (opener,) = qwen.text_processor.tokenizer.encode("<think>")
    body = asking(route) | {"logit_bias": {opener: 100}, "max_tokens": 100}  # It would think for ever.
    if route == "messages":
        body["thinking"] = {"type": "enabled", "budget_tokens": 20}
    else:
        body["thinking_token_budget"] = 20
    if has_schema:
        body["response_format"] = {"type": "json_schema", "schema": SCHEMA}
    text = text_of(answer(qwen, route, **body))
    assert qwen.text_processor.tokenizer.decode(qwen.r0.requests[-1].output) == "<think>" * 20 + "\n</think>"
    assert "".join(text.split()) == ('{"n":7}' if has_schema else "<think>" * 78)
    assert not qwen.gateway.requests


@pytest.mark.parametrize("limit", [{"max_tool_calls": 1}, {"parallel_tool_calls": False}])
def test_a_response_ends_before_one_call_too_many(qwen, limit):
    qwen.r0.script = f"{call('read', n=1)}\n{call('read', n=2)}"
    response = answer(qwen, "responses", input="Look", tools=[{"type": "function", "name": "read"}], **limit)
    assert [item["arguments"] for item in response["output"]] == ['{"n": 1}']
    assert response["status"] == "completed"
