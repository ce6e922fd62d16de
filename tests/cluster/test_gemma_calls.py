"""Gemma 4's calls and thinking, checked against its real templates and transformers' parser."""

import json
from functools import partial

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import Gemma4Config
from transformers.cli.serving.utils import get_response_template

from cluster.chat.conversation import Function
from cluster.chat.gemma_calls.call_format import GEMMA
from cluster.chat.parser import ParserConfig
from cluster.chat.reasoning import ReasoningFormat
from engine.core.events import RequestOutput, Token
from tests.cluster.test_call_slips import FUNCTIONS, QUOTATIONS, RUN, calls_in, taking
from tests.cluster.test_grammars import accepts, begin, wander
from tests.cluster.test_templates import call, said, text_of
from tests.support.cost import count_calls
from tests.support.families import CLOCK, template_of
from tests.support.marked_families import GEMMA4, text_processor_of
from tests.support.parsing import generated, parsed, parsed_any_way

FAMILY = "gemma4_v10"
THOUGHT = ReasoningFormat("<|channel>thought", "<channel|>")
CONFIG = ParserConfig(THOUGHT, GEMMA, FUNCTIONS)
MARK = '<|"|>'
CALL = f"<|tool_call>call:run{{cmd:{MARK}ls{MARK}}}<tool_call|>"


def marked(text):
    """The tests write ^ for the string mark."""
    return text.replace("^", MARK)


def written_by_template(arguments):
    turn = {"role": "assistant", "tool_calls": [call("f", arguments, "a")]}
    tokenizer = text_processor_of(FAMILY).tokenizer.hf_tokenizer
    text = tokenizer.apply_chat_template([*said("user"), turn], tokenize=False)
    return text.partition("<|turn>model\n")[2].removesuffix("<|tool_response>")


def arguments_of(text, schema):
    config = ParserConfig(THOUGHT, GEMMA, {"f": Function(name="f", parameters=schema)})
    ((_, arguments),) = parsed_any_way(config, text)
    return json.loads(arguments)


KEYS = st.text("abZ_-9", min_size=1, max_size=4)
STRINGS = st.lists(st.sampled_from([*'é🦊"\\{}[],:< \n7', "<tool_call|>", "call:f{", "null"])).map("".join)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    SCALARS | STRINGS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=8
)


@given(st.dictionaries(KEYS, VALUES, max_size=4))
def test_any_arguments_that_the_template_writes_are_read_back(arguments):
    assert arguments_of(written_by_template(arguments), {}) == arguments


def test_a_turn_is_read_as_transformers_reads_it():
    arguments = {"a": 'x, "y": }', "b": [1.5, None, {"c": True}], "d": {}}
    text = f"<|channel>thought\nHm.\n<channel|>{written_by_template(arguments)}{CALL}"
    tokenizer = text_processor_of(FAMILY).tokenizer.hf_tokenizer
    template = get_response_template(tokenizer, Gemma4Config())
    expected = tokenizer.parse_response(text, template, prefix="<|turn>model\n")
    found = parsed_any_way(CONFIG, text)
    assert found[0] == ("reasoning", expected["reasoning_content"])
    assert calls_in(found) == [
        (each["function"]["name"], each["function"]["arguments"]) for each in expected["tool_calls"]
    ]


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        (taking(zip="string"), "zip:90210", {"zip": "90210"}),
        (taking(n="integer", dry="boolean"), "n:^7^,dry:^true^", {"n": 7, "dry": True}),
        (taking(n="integer"), "n:^seven^", {"n": "seven"}),
        (taking(n=["integer", "string"]), "n:^7^", {"n": "7"}),
        (taking(n=["integer", "string"]), "n:7", {"n": 7}),
        (taking(zip="string"), "zip:None", {"zip": None}),
        (taking(ids="array"), "ids:^[1, 2]^", {"ids": [1, 2]}),
        (FUNCTIONS["find"].parameters, "zip:90210", {"zip": "90210"}),
        ({"additionalProperties": {"type": "string"}}, "zip:90210", {"zip": "90210"}),
        (
            {
                "properties": {"a": {"items": {"$ref": "#/$defs/A"}}},
                "$defs": {"A": taking(zip="string", n="number")},
            },
            "a:[{zip:90210,n:^1.5^}]",
            {"a": [{"zip": "90210", "n": 1.5}]},
        ),
    ],
)
def test_a_value_takes_the_type_that_the_schema_demands(schema, text, expected):
    assert arguments_of(marked(f"<|tool_call>call:f{{{text}}}<tool_call|>"), schema) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|tool_call>call:run{cmd:^ls^}", {"cmd": "ls"}),
        ("<|tool_call>call:run{cmd:^ls^<tool_call|>", {"cmd": "ls"}),
        ("<|tool_call>call:run{cmd:^ls^}}<tool_call|>", {"cmd": "ls"}),
        ("<|tool_call>call:run{cmd:^ls}<tool_call|>", {"cmd": "ls"}),
        ("<|tool_call>call:run{cmd:ls a, b^,timeout:5}<tool_call|>", {"cmd": "ls a, b", "timeout": 5}),
        ("<|tool_call>call:run{cmd:ls,cwd:^/^}<tool_call|>", {"cmd": "ls", "cwd": "/"}),
        ("<|tool_call>call:run{ ^cmd^: ^ls^ ,\n cwd=^/^, }<tool_call|>", {"cmd": "ls", "cwd": "/"}),
        ('<|tool_call>call:run{"cmd": "a\\nb", "timeout": 5}<tool_call|>', {"cmd": "a\nb", "timeout": 5}),
        ("<|tool_call>run{cmd:^ls^}<tool_call|>", {"cmd": "ls"}),
        ("<|tool_call>call:default_api:run{cmd:^ls^}<tool_call|>", {"cmd": "ls"}),
        ("call:run{cmd:^ls^}", {"cmd": "ls"}),
        ("<|tool_call>call:run<tool_call|>", {}),
        ("<|tool_call>call: run{cmd:^ls^}<tool_call|>", {"cmd": "ls"}),
        ("<|tool_call>call:run{cmd:^ls^],cwd:^/^}<tool_call|>", {"cmd": "ls", "cwd": "/"}),
        ("<|tool_call>call:run{cmd:'ls a, b',cwd:'/'}<tool_call|>", {"cmd": "ls a, b", "cwd": "/"}),
        ("<|tool_call>call:run{cmd:'a' b^}<tool_call|>", {"cmd": "'a' b"}),
    ],
)
def test_a_slip_gives_the_intended_call(text, expected):
    text = marked(f"<|channel>thought\nHm.<channel|>{text}")
    found = parsed_any_way(CONFIG, text)
    assert found == [("reasoning", "Hm."), ("run", json.dumps(expected))]
    tools = [{"function": FUNCTIONS["run"].model_dump()}]
    ids = text_processor_of(FAMILY).tokenizer.encode_continuation(text)
    assert generated(begin(FAMILY, tools=tools), ids) == found


@pytest.mark.parametrize(
    "text", [*QUOTATIONS, "A call: now", "call:other{a:1}", "It starts <|tool_call> so."]
)
def test_an_example_is_text(text):
    text = text.replace("CALL", CALL)
    assert parsed_any_way(CONFIG, text) == [("text", text)]


def test_a_call_in_a_thought_counts_only_if_the_thought_is_never_closed():
    assert parsed_any_way(CONFIG, f"<|channel>thought\nHm.\n{CALL}") == [("reasoning", "Hm."), RUN]
    closed = f"<|channel>thought\nHm.\n{CALL}\n<channel|>No."
    assert parsed_any_way(CONFIG, closed) == [("reasoning", f"Hm.\n{CALL}"), ("text", "No.")]


def test_a_string_may_hold_a_call_that_is_spelled_out():
    encode = text_processor_of(FAMILY).tokenizer.encode_continuation
    ids = encode(marked("<|tool_call>call:f{a:^"), *CALL, marked("^}<tool_call|>"))
    assert calls_in(generated(begin(FAMILY, tools=[CLOCK]), ids)) == [("f", {"a": CALL})]


def test_what_is_not_a_name_is_not_called():
    text = '<|tool_call>call:run(cmd="ls")<tool_call|>'
    assert parsed_any_way(CONFIG, text) == [("text", text)]


def read_tokens(*texts):
    """Each text is tokenized by itself, so a marker that is unpacked into characters is spelled out."""
    ids = text_processor_of(FAMILY).tokenizer.encode_continuation(*texts)
    return generated(begin(FAMILY, tools=[{"function": FUNCTIONS["run"].model_dump()}]), ids)


def test_markers_that_the_model_spells_out_are_text():
    quotation = f"<|channel>thought\nA file's text.\n<channel|>\n{CALL}\nThat is all."
    assert read_tokens(*quotation) == [("text", quotation)]
    found = read_tokens("<|channel>thought\n", *quotation, f"<channel|>{CALL}")
    assert found == [("reasoning", quotation), RUN]


def test_a_string_that_opens_with_a_spelled_mark_closes_with_one():
    assert read_tokens("<|tool_call>call:run{cmd:", *marked("^ls^"), ",cwd:/}<tool_call|>") == [
        ("run", '{"cmd": "ls", "cwd": "/"}')
    ]


@pytest.mark.parametrize(
    ("text", "thought", "answer"),
    [
        ('<|channel>thought\nSay "oui"<channel|>"Oui"', 'Say "oui"', '"Oui"'),
        ("<|channel>thought\nUse `f()`<channel|>`f()` does.", "Use `f()`", "`f()` does."),
        ("<|channel>thought\nNot `<channel|>` yet<channel|>So.", "Not `<channel|>` yet", "So."),
        ("<|channel>thought\n<channel|><|channel>thought\nHm.<channel|>So.", "Hm.", "So."),
        ("<|channel>thought\nHm.<channel|><channel|>So.", "Hm.", "So."),
    ],
)
def test_the_answer_starts_where_the_thinking_ends(text, thought, answer):
    assert read_tokens(text) == [("reasoning", thought), ("text", answer)]


def test_a_truncated_call_is_never_json():
    text = marked("<|tool_call>call:run{cmd:^ls^,more:[1,{a:true}],timeout:10}")
    for length in range(text.index("{") + 1, len(text)):
        ((_, arguments),) = parsed_any_way(CONFIG, text[:length], is_truncated=True)
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments)


FRAGMENTS = [*GEMMA.markers, "call:run{", "cmd:", "timeout:", *'{}[],:="\\ \n1a`', "'", "[" * 120]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=25), st.booleans())
def test_any_arguments_become_json_and_read_the_same_in_pieces(fragments, is_truncated):
    found = parsed_any_way(CONFIG, "<|tool_call>call:run{" + "".join(fragments), is_truncated)
    assert found[0][0] == "run"
    if not is_truncated:
        assert all(isinstance(arguments, dict) for _, arguments in calls_in(found))


@pytest.mark.parametrize(
    ("opening", "repeated"),
    [
        ("", "call:"),
        ("`", "<|tool_call>call:run{cmd:["),
        ("<|tool_call>call:run{", "cmd:ls,"),
        ("<|tool_call>call:run{", "a:{"),
        ("<|tool_call>call:run{", "a:'b,"),
        (f"<|tool_call>call:run{{cmd:{MARK}", "}<tool_call|>"),
    ],
)
def test_no_response_takes_more_than_linear_work(opening, repeated):
    def work(count):
        return count_calls(lambda: parsed(CONFIG, [opening, *[repeated] * count]))

    assert work(1600) < 5 * work(400)


NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]}}}
SCHEMAS = [
    (
        {
            "properties": {
                "b": {"type": "integer", "maximum": 9},
                "C": {"type": "boolean"},
                "a": {"enum": ["x", 1]},
            }
        },
        [{}, {"C": True}, {"b": 9, "a": "x"}, {"C": False, "b": 0, "a": 1}],
        [{"b": 10}, {"a": "y"}, {"d": 1}, {"C": "true"}],
    ),
    (
        {
            "properties": {"a": {}, "b": {"type": "string", "maxLength": 3}, "c": {}},
            "required": ["b"],
        },
        [{"b": 'é"\n'}, {"a": [{"k": None}], "b": "x", "c": "}"}],
        [{}, {"a": 1}, {"c": 1}, {"b": "long"}],
    ),
    (
        {"properties": {"a": {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 3}}},
        [{"a": [1, 2.5]}, {"a": [1, 2, 3]}],
        [{"a": [1]}, {"a": [1, 2, 3, 4]}, {"a": ["1", "2"]}],
    ),
    (
        {"properties": {"a": {"type": "null"}}, "additionalProperties": {"type": "integer"}},
        [{"a": None, "b": 1, "c": 2}, {"b": 1}],
        [{"a": 1}, {"b": "x"}],
    ),
    ({"properties": {"a": {"type": "string", "minLength": 16}}}, [{"a": "<" * 16}], [{"a": "<" * 15}]),
    ({"$ref": "#/$defs/Node", "$defs": {"Node": NODE}}, [{"next": {"next": None}}], [{"next": {"next": 1}}]),
    (FUNCTIONS["find"].parameters, [{"zip": "90210"}, {"n": 1}], [{}, {"zip": 90210}]),
]


def forced(schema):
    return {"tools": [{"function": {"name": "f", "parameters": schema}}], "tool_choice": "required"}


@pytest.mark.parametrize(("schema", "valid", "invalid"), SCHEMAS)
def test_the_grammar_takes_what_the_template_writes_only_if_it_is_valid(schema, valid, invalid):
    for arguments in valid + invalid:
        text = written_by_template(arguments) + "<|tool_response>"
        assert accepts(FAMILY, text, **forced(schema)) == (arguments in valid), arguments


@pytest.mark.parametrize(
    "schema",
    [
        *(schema for schema, _, _ in SCHEMAS),
        {
            "properties": {"a b:": {"const": MARK}, "c": {"prefixItems": [{"const": 1}], "items": False}},
            "required": ["a b:"],
        },
        {"properties": {"a": {"enum": list(range(3000))}}, "required": ["a"]},
        {
            "properties": {"a": {"minLength": 1, "maxLength": 255}, "b": {"minLength": 200}},
            "required": ["a", "b"],
        },
        {
            "properties": {"a": {"$ref": "#x"}},
            "required": ["a"],
            "$defs": {"X": {"$anchor": "x", "const": 1}},
        },
        {"allOf": [taking(a="boolean"), taking(b="null")], "maxProperties": 2},
    ],
)
def test_whatever_the_grammar_allows_is_read_back_as_valid(schema):
    for seed in range(3):
        whole = wander(FAMILY, seed, **forced(schema), parallel_tool_calls=False)
        jsonschema.validate(json.loads(whole.parts[-1].text), schema)


@pytest.mark.parametrize("family", GEMMA4)
def test_text_beside_a_call_leaves_the_models_turn_open(family):
    turn = {
        "role": "assistant",
        "reasoning": "Hm.",
        "content": "So.",
        "tool_calls": [call("get_time", "{}", "a")],
    }
    messages = [*said("user"), turn, {"role": "tool", "tool_call_id": "a", "content": "noon"}]
    text = text_of(family, messages, tools=[CLOCK]).partition("<|turn>model\n")[2]
    assert text.startswith("<|channel>thought\nHm.\n<channel|>") and "So." in text and "<turn|>" not in text
    assert "<tool_call|><|tool_response>response:get_time{" in text and text.endswith("<tool_response|>")


@pytest.mark.parametrize("family", GEMMA4)
def test_a_long_chat_has_the_published_templates_text_after_linear_work(family):
    calls = [call("get_time", {}, "a"), call("get_weather", {}, "b")]
    results = [{"role": "tool", "tool_call_id": each["id"], "content": "x"} for each in calls]
    messages = [*said("user"), {"role": "assistant", "tool_calls": calls}, *results, *said("assistant")]
    render = partial(text_processor_of(family).tokenizer.hf_tokenizer.apply_chat_template, tokenize=False)
    assert render(messages * 3) == render(messages * 3, chat_template=template_of(family))
    assert count_calls(lambda: render(messages * 40)) < 5 * count_calls(lambda: render(messages * 10))


@pytest.mark.parametrize("family", GEMMA4)
def test_thinking_follows_the_effort(family):
    assert "<|think|>" in text_of(family, said("user"), reasoning_effort="low")
    assert "<|think|>" not in text_of(family, said("user"), reasoning_effort="none")


def test_a_thought_is_closed_at_once_where_the_template_cannot_turn_thinking_off():
    tokenizer = text_processor_of("gemma4_v5").tokenizer
    response = begin("gemma4_v5", reasoning_effort="none")
    thought = [Token(each) for each in tokenizer.encode_continuation("<|channel>thought\nHm.")]
    assert response.advance(RequestOutput("a", thought)).needs_resubmit
    assert tokenizer.decode(response.output) == "<|channel>thought\n<channel|>"
    assert generated(response, tokenizer.encode_continuation("So.")) == [("text", "So.")]
