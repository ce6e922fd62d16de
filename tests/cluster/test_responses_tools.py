"""The tools of Responses that are not plain functions, and the shape of its responses."""

import re

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from openresponses_types import types as open_responses

from tests.support.scripted import answer, call, last_prompt, refusal

QUESTION = {"role": "user", "content": "Fix it"}
PATCH = '*** Begin Patch\n-"old" é\n+new\n*** End Patch'
LARK = 'start: "*** Begin Patch\\n" line line "*** End Patch"\nline: /[-+].{1,9}/ "\\n"'
APPLY_PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": LARK},
}
READ = {"type": "function", "name": "read", "description": "Reads a file."}


def test_a_custom_tool_is_offered_with_one_string_and_its_call_goes_out_and_comes_back(qwen):
    qwen.r0.script = call("apply_patch", input=PATCH)
    events = answer(qwen, "responses", input=[QUESTION], tools=[APPLY_PATCH], stream=True)
    assert all(
        words in last_prompt(qwen) for words in ('"apply_patch"', "Edits files.", '"input"', "Begin Patch")
    )
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    deltas = [event["delta"] for event in events if event["type"] == "response.custom_tool_call_input.delta"]
    (item,) = events[-1]["response"]["output"]
    assert (item["type"], item["name"]) == ("custom_tool_call", "apply_patch")
    assert item["input"] == "".join(deltas) == PATCH

    result = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Done."}
    answer(qwen, "responses", input=[QUESTION, item, result], tools=[APPLY_PATCH], max_tokens=1)
    assert call("apply_patch", input=PATCH).replace("\\u00e9", "é") in last_prompt(qwen)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        (APPLY_PATCH["format"], r"\*\*\* Begin Patch\n([-+].{1,9}\n){2}\*\*\* End Patch"),
        ({"type": "grammar", "syntax": "regex", "definition": r'"[a-c]{3}/[0-9]"'}, r'"[a-c]{3}/[0-9]"'),
    ],
)
@pytest.mark.parametrize("effort", ["none", "high"])
def test_a_forced_custom_tool_follows_its_grammar(qwen, form, pattern, effort):
    opener, closer = qwen.text_processor.tokenizer.encode("<think></think>")
    response = answer(
        qwen,
        "responses",
        input="Fix it",
        tools=[READ, APPLY_PATCH | {"format": form}],
        tool_choice={"type": "custom", "name": "apply_patch"},
        reasoning={"effort": effort},
        logit_bias={opener: 50, closer: 100},
        frequency_penalty=2,
        seed=0,
    )
    item = Response.model_validate(response).output[-1]
    assert item.type == "custom_tool_call"
    assert re.fullmatch(pattern, item.input)


def test_a_custom_tools_broken_grammar_is_refused_if_it_is_forced(qwen):
    broken = APPLY_PATCH | {"format": {"type": "grammar", "definition": "start: missing"}}
    assert "missing" in refusal(qwen, "responses", input="Fix it", tools=[broken], tool_choice="required")


def additional(*tools):
    return {"type": "additional_tools", "role": "developer", "tools": list(tools)}


def test_additional_tools_are_offered_with_their_namespaces(qwen):
    namespace = {"type": "namespace", "name": "files", "description": "Local.", "tools": [READ, APPLY_PATCH]}
    qwen.r0.script = f"{call('files__read')}\n{call('files__apply_patch', input='a')}"
    output = answer(qwen, "responses", input=[additional(namespace), QUESTION])["output"]
    assert [(item["type"], item["namespace"], item["name"]) for item in output] == [
        ("function_call", "files", "read"),
        ("custom_tool_call", "files", "apply_patch"),
    ]
    listing = last_prompt(qwen).partition("</tools>\n")[0]
    assert all(words in listing for words in ("Local.", "Reads a file.", "Edits files."))


def test_tools_that_the_client_finds_or_adds_later_keep_the_prefix(qwen):
    tools = [{"type": "tool_search", "execution": "client", "description": "Finds tools."}]
    qwen.r0.script = call("tool_search", query="files")
    (search,) = Response.model_validate(answer(qwen, "responses", input=[QUESTION], tools=tools)).output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "files"})
    first = last_prompt(qwen)

    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [READ]}
    history = [QUESTION, search.model_dump(), found, additional(APPLY_PATCH)]
    qwen.r0.script = f"{call('read')}\n{call('apply_patch', input='a')}"
    output = answer(qwen, "responses", input=history, tools=tools)["output"]
    assert [item["type"] for item in output] == ["function_call", "custom_tool_call"]
    assert last_prompt(qwen).startswith(first)
    assert all(words in last_prompt(qwen) for words in ("Reads a file.", "Edits files."))


def specified_events():
    kinds = [kind for name, kind in vars(open_responses).items() if name.endswith("StreamingEvent")]
    return {name.value: kind for kind in kinds for name in kind.model_fields["type"].annotation}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"max_output_tokens": 20},
        {"temperature": 0.5, "top_p": 0.9, "reasoning": {"effort": "minimal"}, "metadata": {"a": "b"}},
        {"tool_choice": {"type": "function", "name": "read"}, "instructions": "Be brief."},
        {"tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "read"}]}},
        {"text": {"format": {"type": "json_object"}}, "tool_choice": "required"},
    ],
)
def test_responses_and_their_events_are_valid_by_the_open_responses_specification(qwen, fields):
    prose = "" if "text" in fields else "One moment.\n"
    qwen.r0.script = f"<think>\nHm.\n</think>\n\n{prose}{call('read', path='a')}"
    body = {"input": "Fix it", "tools": [READ]} | fields
    response = open_responses.ResponseResource.model_validate(answer(qwen, "responses", **body))
    assert response.temperature == fields.get("temperature", 1)

    specified = specified_events()
    for event in answer(qwen, "responses", **body, stream=True):
        # The specification and OpenAI name these differently, and the agents read OpenAI's names.
        name = event["type"].replace("reasoning_text", "reasoning")
        specified[name].model_validate(event | {"type": name})
