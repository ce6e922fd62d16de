"""A finished response follows its whole schema, or ends in an error that names the keyword."""

import json

import jsonschema
import pytest

from cluster.chat.checker import find_schema_violation
from tests.cluster.test_grammars import wander
from tests.support.scripted import answer, call, refusal

QUESTION = [{"role": "user", "content": "Go"}]
CASES = [
    ("oneOf", {"oneOf": [{"type": "integer"}, {"minimum": 0}]}, 1, -1),
    ("uniqueItems", {"type": "array", "uniqueItems": True}, [1, 1], [1, 2]),
    ("contains", {"type": "array", "contains": {"const": 7}}, [1], [1, 7]),
    ("not", {"not": {"const": "a"}}, "a", "b"),
    ("minimum", {"if": {"type": "integer"}, "then": {"minimum": 5}}, 1, 5),
    ("pattern", {"type": "string", "pattern": "^(?!old)"}, "old", "new"),
    ("dependentRequired", {"type": "object", "dependentRequired": {"a": ["b"]}}, {"a": 1}, {"b": 1}),
]


def holding(schema):
    return {"type": "object", "properties": {"value": schema}, "required": ["value"]}


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def forced(schema):
    return {"tools": [{"function": {"name": "f", "parameters": schema}}], "tool_choice": "required"}


@pytest.mark.parametrize("is_call", [False, True])
@pytest.mark.parametrize(("keyword", "schema", "wrong", "right"), CASES, ids=[case[0] for case in CASES])
def test_a_response_that_breaks_a_keyword_beyond_the_grammar_ends_in_an_error(
    qwen, keyword, schema, wrong, right, is_call
):
    def writing(value):
        qwen.r0.script = call("f", value=value) if is_call else json.dumps({"value": value})
        demand = forced if is_call else formatted
        return {"messages": QUESTION, **demand(holding(schema))}

    message = refusal(qwen, "chat/completions", status=500, **writing(wrong))
    assert f"$.value breaks the keyword {keyword}" in message
    (choice,) = answer(qwen, "chat/completions", **writing(right))["choices"]
    assert choice["finish_reason"] == ("tool_calls" if is_call else "stop")


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("completions", {"prompt": "Go"}),
        ("chat/completions", {"messages": QUESTION}),
        ("responses", {"input": QUESTION}),
        ("messages", {"messages": QUESTION}),
    ],
)
def test_a_stream_that_breaks_its_schema_never_reports_an_ordinary_end(qwen, route, body):
    qwen.r0.script = "[1, 1]"
    *earlier, last = answer(qwen, route, **body, **formatted({"uniqueItems": True}), stream=True)
    assert "uniqueItems" in last.get("response", last)["error"]["message"]
    assert not any(word in json.dumps(earlier) for word in ('"stop"', "end_turn", "response.completed"))


def test_a_response_that_the_client_cut_short_is_not_blamed_on_the_model(qwen):
    qwen.r0.script = '{"value": "a b"}'
    body = {"messages": QUESTION, **formatted(holding({}))}
    assert answer(qwen, "chat/completions", **body, max_tokens=3)["choices"][0]["finish_reason"] == "length"
    assert refusal(qwen, "chat/completions", **body, stop=" b").startswith("stop: ended the response early")


def test_a_strict_tools_call_is_checked_even_if_it_slipped_past_the_grammar(qwen):
    qwen.r0.script = '{"name": "f", "arguments": {"value": "a"}}\n</tool_call>'
    tools = [{"function": {"name": "f", "parameters": holding({"type": "integer"}), "strict": True}}]
    assert "keyword type" in refusal(qwen, "chat/completions", status=500, messages=QUESTION, tools=tools)


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3_coder", "mistral-v13"])
def test_only_the_keyword_that_cannot_be_compiled_is_relaxed(family):
    code = {"type": "string", "maxLength": 3}
    schema = closed(code=code | {"pattern": "^(?!x)"}, size={"enum": [1, 2]})
    for seed in range(3):
        arguments = json.loads(
            wander(family, seed, **forced(schema), parallel_tool_calls=False).parts[-1].text
        )
        jsonschema.validate(arguments, closed(code={"type": "string"}, size={"enum": [1, 2]}))


def test_an_optional_choice_of_words_is_enforced_in_xml():
    schema = closed(unit={"anyOf": [{"type": "string", "enum": ["C", "F"]}, {"type": "null"}]})
    responses = [
        wander("qwen3_coder", seed, **forced(schema), parallel_tool_calls=False) for seed in range(12)
    ]
    units = {json.loads(whole.parts[-1].text)["unit"] for whole in responses}
    assert {None} < units <= {"C", "F", None}


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3_coder", "llama3_1", "mistral-v13"])
def test_a_forced_call_fits_a_branch_of_its_root(family):
    schema = {"oneOf": [closed(zip={"enum": ["90210"]}), closed(n={"const": 7})]}
    responses = [wander(family, seed, **forced(schema), parallel_tool_calls=False) for seed in range(20)]
    arguments = {json.dumps(json.loads(whole.parts[-1].text)) for whole in responses}
    assert arguments == {'{"zip": "90210"}', '{"n": 7}'}


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"multipleOf": 0.1}, "0.3"),
        ({"pattern": r"^\p{L}+$"}, '"é"'),
        ({"minimum": 0, "exclusiveMinimum": True}, "0.5"),
        ({"type": "string", "nullable": True}, "null"),
        ({"type": "str", "required": True}, '"a"'),
        (
            {"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 1, "exclusiveMinimum": False},
            "1",
        ),
    ],
)
def test_a_response_that_is_right_passes_a_schema_as_people_write_it(schema, text):
    assert find_schema_violation(schema, text) == ""


def test_a_check_that_would_never_end_fails_and_the_next_is_made():
    steps = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    doubling = {"$ref": "#/$defs/0", "$defs": steps | {"40": {}}}
    assert "takes more than" in find_schema_violation(doubling, "1")
    assert "maximum" in find_schema_violation({"maximum": 0}, "1")
