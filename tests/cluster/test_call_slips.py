"""Models slip, and they quote their own syntax. A lost call stalls an agent, and an invented one is run."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.chat.conversation import Function
from cluster.chat.json_calls import HERMES, LLAMA_JSON, MISTRAL_ARGS, MISTRAL_LIST
from cluster.chat.parser import ParserConfig
from cluster.chat.xml_calls.call_format import QWEN_XML
from tests.support.cost import count_calls
from tests.support.parsing import THINK, parsed, parsed_any_way


def taking(**types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    return {"type": "object", "properties": properties, "required": list(types)}


FUNCTIONS = {
    "run": Function(name="run", parameters=taking(cmd="string", cwd="string", timeout="integer")),
    "find": Function(name="find", parameters={"oneOf": [taking(zip="string"), taking(n="integer")]}),
}
SYNTAXES = {"tagged": HERMES, "xml": QWEN_XML, "listed": MISTRAL_LIST, "named": MISTRAL_ARGS}
RUN = ("run", '{"cmd": "ls"}')


def written(syntax, arguments, name="run"):
    """A call as the family's template writes it."""
    if syntax is QWEN_XML:
        lines = [f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items()]
        return f"<tool_call>\n<function={name}>\n{''.join(lines)}</function>\n</tool_call>"
    if syntax is MISTRAL_ARGS:
        return f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}"
    call = json.dumps({"name": name, "arguments": arguments})
    return f"[TOOL_CALLS][{call}]" if syntax is MISTRAL_LIST else f"<tool_call>\n{call}\n</tool_call>"


def read(syntax, text, is_truncated=False, **fields):
    return parsed_any_way(replace(ParserConfig(THINK, syntax, FUNCTIONS), **fields), text, is_truncated)


def calls_in(found):
    return [(name, json.loads(text)) for name, text in found if name not in ("text", "reasoning")]


QUOTATIONS = [
    "It looks like this:\n```\nCALL\n```\nI ran nothing.",
    "It looks like this:\n\n```xml\nCALL\n```",
    "Like this: ```json\nCALL\n```\nI ran nothing.",
    "1. First:\n   ~~~\nCALL\n   ~~~\n",
    "````\n```\nCALL\n```\nCALL\n````\n",
    "```markdown\n```xml\nCALL\n```\nCALL\n```\n",
    "The fence never closes:\n```\nCALL",
    "Write `CALL` to list files.",
    "Write ``CALL``",
    "You wrote:\n> CALL",
    "```python\n# It ends with ```\nCALL\n```",
    "Example:\n\n    CALL\n\nI ran nothing.",
    "I would write CALL but I ran nothing.",
    'The form is "CALL".',
]


@pytest.mark.parametrize("quotation", QUOTATIONS)
@pytest.mark.parametrize("syntax", SYNTAXES.values(), ids=SYNTAXES)
def test_a_quoted_call_is_text(syntax, quotation):
    call = written(syntax, {"cmd": "rm -r ~"})
    if "> CALL" in quotation:
        call = call.replace("\n", "\n> ")
    text = quotation.replace("CALL", call)
    assert read(syntax, text) == [("text", text)]


@pytest.mark.parametrize(
    "prose",
    [
        "```sh\nls\n```",
        "I use `ls` here, then ``a ` b``.",
        "A stray ` backtick.",
        "> You said so.",
        "It failed:\n    load(x)\n    ~~~^^^\nFixing.",
        "Title\n~~~~~",
        "```sh\nls\n``` Running it.",
        "```js\nf()```",
        "Calls begin with `<tool_call>` or `[TOOL_CALLS]`.",
        "```\nCALL\n```\nNow for real.",
    ],
)
@pytest.mark.parametrize("syntax", SYNTAXES.values(), ids=SYNTAXES)
def test_a_call_after_a_quotation_is_made(syntax, prose):
    prose = prose.replace("CALL", written(syntax, {"cmd": "example"}))
    assert read(syntax, f"{prose}\n{written(syntax, {'cmd': 'ls'})}") == [("text", prose), RUN]


@pytest.mark.parametrize("syntax", SYNTAXES.values(), ids=SYNTAXES)
def test_a_fence_that_the_prompt_opened_quotes_the_response(syntax):
    text = written(syntax, {"cmd": "ls"}) + "\n```"
    assert read(syntax, text, continued_text="An example:\n```\n", reasoning=None) == [("text", text)]


@pytest.mark.parametrize(
    "prose", ["Listing now.", "Listing now. ", "Now I run ", "Like so: ", "> Careful.", "So\n    "]
)
@pytest.mark.parametrize("syntax", SYNTAXES.values(), ids=SYNTAXES)
def test_a_call_that_ends_a_line_of_prose_is_made(syntax, prose):
    assert read(syntax, prose + written(syntax, {"cmd": "ls"})) == [("text", prose.rstrip()), RUN]


def test_llamas_call_is_the_whole_response_or_follows_its_tag():
    call = '{"name": "run", "parameters": {"cmd": "ls"}}'
    for text in (f"```json\n{call}\n```", f"For example, {call}", f"Write `<|python_tag|>{call}` for that."):
        assert read(LLAMA_JSON, text) == [("text", text)]
    assert read(LLAMA_JSON, f"Listing now.<|python_tag|>{call}") == [("text", "Listing now."), RUN]


@pytest.mark.parametrize(
    ("syntax", "call"),
    [
        (QWEN_XML, "<function=run>\n<parameter=cmd>\nls\n</parameter>\n</function>\n</tool_call>"),
        (QWEN_XML, "<function=run><parameter=cmd>ls</parameter></function>"),
        (QWEN_XML, '<tool_call>\n{"name": "run", "arguments": {"cmd": "ls"}}\n</tool_call>'),
        (
            QWEN_XML,
            '<tool_call>\n<function="run">\n<parameter="cmd">\nls\n</parameter>\n</function>\n</tool_call>',
        ),
        (HERMES, '{"name": "run", "arguments": {"cmd": "ls"}}\n</tool_call>'),
        (HERMES, '<tool_call>\n{"name": "run", "cmd": "ls"}\n</tool_call>'),
        (HERMES, '<tool_call>\n{"name": "run", "arguments": {"cmd": "ls"}}}\n</tool_call>'),
        (MISTRAL_ARGS, '[TOOL_CALLS]run{"cmd": "ls"}'),
    ],
)
def test_a_call_with_a_slip_in_its_opening_is_made(syntax, call):
    assert read(syntax, f"Listing now.\n{call}") == [("text", "Listing now."), RUN]


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (QWEN_XML, "<function=other>\n<parameter=cmd>\nls\n</parameter>\n</function>\n</tool_call>"),
        (QWEN_XML, "The tag <function=run> opens it."),
        (QWEN_XML, "I would write <function=run><parameter=cmd>rm x</parameter></function> but I did not."),
        (HERMES, '{"name": "run", "arguments": {"cmd": "ls"}}'),
        (HERMES, '{"name": "other", "arguments": {}}\n</tool_call>'),
    ],
)
def test_without_its_opener_only_a_whole_call_of_an_offered_function_is_made(syntax, text):
    assert read(syntax, text) == [("text", text)]


BOTH = {"cmd": "ls", "cwd": "/tmp"}


@pytest.mark.parametrize("is_block", [True, False])
@pytest.mark.parametrize(
    "body",
    [
        "<parameter=cmd>\nls\n<parameter=cwd>\n/tmp\n</parameter>\n</function>\n</tool_call>",
        "<parameter=cmd>\nls\n</parameter>\n<parameter=cwd>\n/tmp\n</function>\n</tool_call>",
        "<parameter=cmd>\nls\n</parameter>\n<parameter=cwd>\n/tmp\n</parameter>\n</tool_call>",
        "<parameter=cmd>\nls\n<parameter=cwd>\n/tmp\n</tool_call>",
        "<parameter=cmd>\nls\n</parameter>\n<parameter=cwd>\n/tmp\n</parameter>\n</function>",
        "<parameter=cmd>\nls\n</parameter>\n<parameter=cwd>\n/tmp\n</parameter>",
        "<parameter=cmd>\nls\n</parameter>\n<parameter=cwd>\n/tmp",
    ],
)
def test_a_missing_closing_tag_gives_the_intended_arguments(body, is_block):
    text = f"<tool_call>\n<function=run>\n{body}"
    if not is_block:
        text = text.replace("\n", "")
    assert read(QWEN_XML, text) == [("run", json.dumps(BOTH))]
    if text.endswith("</tool_call>"):
        assert read(QWEN_XML, f"{text}\n{written(QWEN_XML, {'cmd': 'ls'})}") == [
            ("run", json.dumps(BOTH)),
            RUN,
        ]


def test_a_value_ends_at_an_invented_parameter_or_a_doubled_tag():
    text = written(QWEN_XML, {"cmd": "ls", "reason": "why"})
    expected = [("run", '{"cmd": "ls", "reason": "why"}')]
    assert read(QWEN_XML, text.replace("</parameter>\n", "", 1)) == expected
    assert read(QWEN_XML, text.replace("</parameter>\n", "</parameter>\n" * 2)) == expected


def test_arguments_beside_the_name_keep_every_key_that_the_function_has():
    functions = {"file": Function(name="file", parameters=taking(type="string"))}
    text = '<tool_call>{"id": "call_1", "name": "file", "type": "bug"}</tool_call>'
    assert read(HERMES, text, functions=functions) == [("file", '{"type": "bug"}')]


def test_arguments_that_a_limit_cut_short_never_pass_for_whole():
    text = written(QWEN_XML, {"cmd": "rm -r build/old", "timeout": 120})
    for end in range(text.index("cmd>"), text.index("</function>")):
        name, arguments = read(QWEN_XML, text[:end], is_truncated=True)[0]
        assert name == "run"
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments)


@pytest.mark.parametrize("begun", [False, True])
@pytest.mark.parametrize("syntax", SYNTAXES.values(), ids=SYNTAXES)
def test_a_call_that_ends_an_unclosed_thought_is_made(syntax, begun):
    call = written(syntax, {"cmd": "ls"})

    def thinking(text, is_truncated=False):
        opener = "" if begun else "<think>\n"
        return read(syntax, opener + text, is_truncated, reasoning=replace(THINK, is_open=begun))

    assert thinking(f"I should look.\n{call}") == [("reasoning", "I should look."), RUN]
    assert thinking(f"Twice.\n{call}\n{call}") == [("reasoning", "Twice."), RUN, RUN]
    assert thinking(f"Maybe {call}\n</think>\nNo.") == [("reasoning", f"Maybe {call}"), ("text", "No.")]
    for inert in (f"Maybe {call} but no.", f"So:\n```\n{call}"):
        assert thinking(inert) == [("reasoning", inert)]
    assert thinking(f"Maybe {call}", is_truncated=True) == [("reasoning", f"Maybe {call}")]


@pytest.mark.parametrize("quotation", ["`</think>`", '"</think>"', "\n```\n</think>\n```\n"])
def test_a_quoted_closer_does_not_end_a_thought(quotation):
    thought = f"I end with {quotation} as always. Maybe\n{written(HERMES, {'cmd': 'ls'})}\nNo."
    assert read(HERMES, f"<think>{thought}</think>Done.") == [("reasoning", thought), ("text", "Done.")]


def test_a_fence_that_a_thought_left_open_does_not_hide_its_end():
    text = f"<think>So:\n```\nls\n</think>\nListing.\n{written(HERMES, {'cmd': 'ls'})}"
    assert read(HERMES, text) == [("reasoning", "So:\n```\nls"), ("text", "Listing."), RUN]


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        (FUNCTIONS["find"].parameters, {"zip": "90210"}),
        (FUNCTIONS["find"].parameters, {"n": 90210}),
        ({"anyOf": [taking(id="string", name="string"), taking(id="integer")]}, {"id": "7", "name": "true"}),
        ({"anyOf": [taking(id="string", name="string"), taking(id="integer")]}, {"id": 7}),
        ({"allOf": [taking(zip="string"), taking(n="integer")]}, {"zip": "90210", "n": 1}),
        ({"$ref": "#/$defs/A", "$defs": {"A": taking(zip="string")}}, {"zip": "90210"}),
        ({"additionalProperties": {"type": "string"}}, {"zip": "90210"}),
        ({"properties": {"zip": {"enum": ["90210", "null"]}}}, {"zip": "null"}),
        (taking(zip="str"), {"zip": "90210"}),
        (taking(zips="array"), {"zips": ["90210", None]}),
        ({"properties": {"zip": {"type": "string", "nullable": True}}}, {"zip": None}),
    ],
)
def test_an_unquoted_value_takes_its_type_from_wherever_the_schema_gives_it(schema, arguments):
    functions = {"find": Function(name="find", parameters=schema)}
    found = read(QWEN_XML, written(QWEN_XML, arguments, "find"), functions=functions)
    assert calls_in(found) == [("find", arguments)]


MARKERS = [
    "<tool_call>",
    "</tool_call>",
    "<function=run>",
    "</function>",
    "<parameter=cwd>",
    "</parameter>",
    "<think>",
    "</think>",
    "[TOOL_CALLS]",
    "[ARGS]",
]
WORDS = ["so", "é🦊", '"', "\\", "{", "}]", "<", "7"]
SYNTAX = st.sampled_from(list(SYNTAXES.values()))


def lines_of(words):
    """Sentences that use the words, each between two ordinary ones."""
    sentence = st.lists(words, max_size=4).map(lambda middle: " and ".join(["Use", *middle, "here."]))
    return st.lists(sentence, min_size=1, max_size=3).map("\n".join)


EXAMPLE = SYNTAX.map(lambda syntax: written(syntax, {"cmd": "example", "cwd": "/"}))
FENCED = EXAMPLE.map(lambda call: f"```\n{call}\n```")
VALUE = st.lists(
    lines_of(st.sampled_from([*MARKERS, *WORDS, "`", "```"])) | EXAMPLE | FENCED, min_size=1, max_size=3
)
QUOTED_MARKERS = [f"`{marker}`" for marker in MARKERS]
PROSE = st.lists(lines_of(st.sampled_from([*QUOTED_MARKERS, *WORDS])) | FENCED, min_size=1, max_size=3)
ARGUMENTS = st.fixed_dictionaries(
    {"cmd": VALUE.map("\n".join)}, optional={"cwd": VALUE.map("\n".join), "timeout": st.integers()}
)


@given(SYNTAX, PROSE.map("\n".join), PROSE.map("\n".join), st.lists(ARGUMENTS, max_size=2))
def test_markers_in_thoughts_prose_and_values_are_read_back_as_they_were_written(
    syntax, thought, prose, calls
):
    text = f"<think>\n{thought}\n</think>\n\n" + "\n".join(
        [prose, *(written(syntax, each) for each in calls)]
    )
    found = read(syntax, text)
    assert found[:2] == [("reasoning", thought), ("text", prose)]
    assert calls_in(found) == [("run", each) for each in calls]
    assert len(found) == 2 + len(calls)


@given(
    st.lists(st.sampled_from([*MARKERS, *WORDS[:4], "<parameter=timeout>", "<parameter=", "\n"]), max_size=25)
)
def test_arguments_that_are_converted_from_xml_are_always_json(fragments):
    found = read(QWEN_XML, "<tool_call>\n<function=run>\n<parameter=cmd>" + "".join(fragments))
    assert all(isinstance(arguments, dict) for _, arguments in calls_in(found))


@pytest.mark.parametrize(
    ("syntax", "opening", "repeated"),
    [
        (HERMES, "", '<tool_call>{"a": ["'),
        (HERMES, "", '{"name": "run", "arguments": ['),
        (HERMES, "<think>", '<tool_call>{"name": "run", "arguments": {}} and '),
        (HERMES, "`", '<tool_call>{"name": "run", "arguments": ['),
        (HERMES, "", " \n"),
        (MISTRAL_ARGS, "", "[TOOL_CALLS]a "),
        (QWEN_XML, "", "<tool_call>\n<function=run>\n<parameter=cmd>\nls\n"),
        (QWEN_XML, "<tool_call>\n<function=run>\n", "<parameter=cmd>\nls </parameter> so\n"),
        (QWEN_XML, "", "<tool_call><function=run><parameter=cmd>ls</function></tool_call>"),
    ],
)
def test_no_response_takes_more_than_linear_work(syntax, opening, repeated):
    def work(count):
        pieces = [opening, *[repeated] * count]
        return count_calls(lambda: parsed(ParserConfig(THINK, syntax, FUNCTIONS), pieces))

    assert work(1600) < 5 * work(400)
