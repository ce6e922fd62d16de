"""Reasoning and tool calls, read from what the families' real templates write."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.chat.conversation import Conversation, Function
from cluster.chat.json_calls import HERMES, LLAMA_JSON, MISTRAL_ARGS, MISTRAL_LIST
from cluster.chat.parser import ParserConfig
from cluster.chat.xml_calls.call_format import QWEN_XML
from cluster.generation.prompts import Prompter
from cluster.text.parts import merged
from engine.core.events import RequestOutput, Token
from engine.core.request import Limits, SamplingParams
from tests.support.families import CLOCK, LLAMA, QWEN, THINKING, WITH_TOOLS, text_processor_of
from tests.support.parsing import THINK, blocks, parsed

PROPERTIES = {
    "path": {"type": "string", "minLength": 1},
    "code": {"type": "string"},
    "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "line": {"type": "integer"},
    "dry": {"type": "boolean"},
    "more": {"$ref": "#/$defs/More"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"More": {"type": "object"}}}
EDIT = {"type": "function", "function": {"name": "edit", "description": "Edits.", "parameters": SCHEMA}}
ARGUMENTS = {
    "path": '  é🦊 "a\\b" }] <b>',
    "code": "    if x:\n\treturn {\n",
    "zip": "01234",
    "line": 7,
    "dry": True,
    "more": {"list": [1.5, None, "</tool_call>"]},
}
QUESTION = [{"role": "user", "content": "Go"}]
FUNCTIONS = {"edit": Function.check(EDIT["function"]), "get_time": Function(name="get_time")}


def begin(family, **fields):
    conversation = Conversation.check({"messages": QUESTION, "tools": [EDIT, CLOCK], **fields})
    return Prompter(text_processor_of(family), Limits(8192, 10**6)).chat(conversation, SamplingParams())


def written_by_template(family, message):
    """The text that follows the prompt when the template itself writes the assistant's turn."""
    tokenizer, tools = (
        text_processor_of(family).tokenizer.hf_tokenizer,
        [EDIT, CLOCK | {"function": FUNCTIONS["get_time"].model_dump()}],
    )
    prompt = tokenizer.apply_chat_template(QUESTION, tools=tools, add_generation_prompt=True, tokenize=False)
    turn = tokenizer.apply_chat_template(
        [*QUESTION, {"role": "assistant", **message}], tools=tools, tokenize=False
    )
    assert turn.startswith(prompt)
    return turn[len(prompt) : turn.rindex(tokenizer.eos_token)]


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_a_turn_that_the_template_wrote_is_read_back_however_it_is_split(family):
    calls = [("edit", ARGUMENTS), ("get_time", {})][: 1 if family in LLAMA else 2]
    message = {
        "content": "Let me <look>." if family in [*QWEN, "mistral-v13"] else "",
        "tool_calls": [
            {"id": f"call{n}0000", "type": "function", "function": {"name": name, "arguments": arguments}}
            for n, (name, arguments) in enumerate(calls)
        ],
    } | ({"reasoning_content": "Hm.\n\nA <tool_call> or [TOOL_CALLS]?"} if family in THINKING else {})
    expected = [
        (kind, message[key])
        for kind, key in (("reasoning", "reasoning_content"), ("text", "content"))
        if message.get(key)
    ]
    expected += [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]
    text, reply = written_by_template(family, message), begin(family)
    layout = reply.spec.parser_config

    for cut in range(len(text) + 1):
        assert parsed(layout, [text[:cut], text[cut:]]) == expected, cut
    assert parsed(layout, text) == expected

    ids = text_processor_of(family).tokenizer.encode_continuation(text)
    deltas = [reply.advance(RequestOutput("a", [Token(token)])) for token in ids]
    deltas.append(reply.advance(RequestOutput("a", [], finish_reason="stop")))
    assert (
        blocks(merged(part for delta in deltas for part in delta.parts))
        == blocks(reply.whole.parts)
        == expected
    )
    found = [part.call for part in reply.whole.parts if part.call]
    assert [call.index for call in found] == list(range(len({call.id for call in found})))
    assert sum(bool(delta.parts) for delta in deltas) > 20, "arguments stream"
    assert (reply.reasoning_tokens > 5) == (family in THINKING) and reply.reasoning_tokens < 30


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_a_plain_answer_is_all_text(family):
    message = {"content": 'It is {"name": "Bob"} < 3 [TOOL'} | (
        {"reasoning_content": "Hm."} if family in THINKING else {}
    )
    found = parsed(begin(family).spec.parser_config, written_by_template(family, message))
    assert [(kind, text.strip()) for kind, text in found][-1] == ("text", message["content"])
    assert len(found) == len(message)


ODD = [
    (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "edit"}</tool_call>', [("edit", '{"a": 1}')]),
    (HERMES, '<tool_call>{"name": "edit", "arguments": "{\\"a\\": 1}"}', [("edit", '{"a": 1}')]),
    (
        HERMES,
        '<tool_call>[{"name": "a"}, {"name": "b", "arguments": null}]</tool_call>',
        [("a", "{}"), ("b", "{}")],
    ),
    (HERMES, '<tool_call>{"name": "edit", "arguments": {"a": "cut', [("edit", '{"a": "cut')]),
    (
        HERMES,
        '<tool_call>{"name": "a", "arguments": {"b": [1}</tool_call> Oh',
        [("a", '{"b": [1}'), ("text", "Oh")],
    ),
    (HERMES, 'Use <tool_call> so \n<tool_call>{"na', [("text", 'Use <tool_call> so \n<tool_call>{"na')]),
    (HERMES, " \n Spaces stay <tool_ \n", [("text", " \n Spaces stay <tool_ \n")]),
    (HERMES, "\n<think>\nnever ends </thin", [("reasoning", "never ends </thin")]),
    (HERMES, "<think>\n\n</think>\n\nOf <think>", [("text", "Of <think>")]),
    (QWEN_XML, "<tool_call>\n<function=edit>\n<parameter=path>\ncut", [("edit", '{"path": "cut')]),
    (
        QWEN_XML,
        "<tool_call><function=edit><parameter=line>x</parameter></function>",
        [("edit", '{"line": "x"}')],
    ),
    (
        QWEN_XML,
        "<tool_call><function=edit><parameter=zip>None</parameter></function>",
        [("edit", '{"zip": null}')],
    ),
    (
        QWEN_XML,
        "<tool_call><function=edit><parameter=zip>123</parameter></function>",
        [("edit", '{"zip": "123"}')],
    ),
    (QWEN_XML, "<tool_call><function=new><parameter=n>[1]</parameter></function>", [("new", '{"n": [1]}')]),
    (LLAMA_JSON, '{"name": "Bob", "parameters": {}}', [("text", '{"name": "Bob", "parameters": {}}')]),
    (LLAMA_JSON, '{"age": 3, "name": "edit"}', [("text", '{"age": 3, "name": "edit"}')]),
    (
        LLAMA_JSON,
        '<|python_tag|>{"type": "function", "name": "edit", "parameters": {}}; {"name": "get_time"}',
        [("edit", "{}"), ("get_time", "{}")],
    ),
    (QWEN_XML, '<tool_call><function=edit><parameter=path>"a"</parameter>', [("edit", r'{"path": "\"a\""')]),
    (MISTRAL_LIST, "[TOOL_CALLS] no", [("text", "[TOOL_CALLS] no")]),
    (MISTRAL_ARGS, "Hi[TOOL_CALLS]edit", [("text", "Hi[TOOL_CALLS]edit")]),
]


@pytest.mark.parametrize(("syntax", "text", "expected"), ODD)
def test_what_is_malformed_or_cut_short_raises_nothing_and_loses_nothing(syntax, text, expected):
    for pieces in (text, *([text[:cut], text[cut:]] for cut in range(len(text)))):
        assert parsed(ParserConfig(THINK, syntax, FUNCTIONS), pieces, is_truncated=True) == expected


FRAGMENTS = [
    *(
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "<function=edit>",
        "</function>",
    ),
    *(
        "<parameter=path>",
        "<parameter=line>",
        "</parameter>",
        '{"name": "edit"',
        ', "arguments": ',
        "<|python_tag|>",
    ),
    *'{}[]",:;\\<\n a1`>',
    "\n```\n",
    " " * 200,
]


@pytest.mark.parametrize("syntax", [HERMES, QWEN_XML, MISTRAL_LIST, MISTRAL_ARGS, LLAMA_JSON])
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30), st.integers(1, 9), st.booleans())
def test_any_text_reads_the_same_whole_and_in_pieces(syntax, fragments, size, is_truncated):
    text, layout = "".join(fragments), ParserConfig(THINK, syntax, FUNCTIONS)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    whole = parsed(layout, [text], is_truncated=is_truncated)
    assert (
        parsed(layout, pieces, is_truncated=is_truncated)
        == parsed(layout, fragments, is_truncated=is_truncated)
        == whole
    )


def test_stop_strings_are_sought_in_the_text_alone():
    call = '<tool_call>{"name": "edit", "arguments": {"a": "END"}}</tool_call>'
    text = f"<think>a END</think>Go EN{call}D so END no"
    expected = [("reasoning", "a END"), ("text", "Go EN"), ("edit", '{"a": "END"}'), ("text", "D so ")]
    assert parsed(ParserConfig(THINK, HERMES, FUNCTIONS), text, ["END"]) == expected


def test_an_opener_inside_a_json_answer_is_part_of_it():
    text = '{"a": "<tool_call>{\\"name\\": 1} [TOOL_CALLS]edit[ARGS]{}"}'
    assert parsed(ParserConfig(None, MISTRAL_ARGS, FUNCTIONS, is_json=True), text) == [("text", text)]
