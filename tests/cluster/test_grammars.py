"""Whatever a model prefers, a reply under its grammar reads back as what the request demanded."""

import json
from random import Random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher

from cluster import limits
from cluster.chat.conversation import Conversation
from cluster.generation.prompts import Prompter
from engine.core.errors import InvalidRequest
from engine.core.events import RequestOutput, Token
from engine.core.request import Limits, SamplingParams
from engine.grammar.matcher import PARSER_LIMITS, GrammarCompiler
from tests.cluster.test_parsing import ARGUMENTS, EDIT, written_by_template
from tests.support.families import CLOCK, THINKING, WEATHER, WITH_TOOLS
from tests.support.marked_families import MARKED, lexicon_of, marker_tokens, text_processor_of

FAMILIES = [*WITH_TOOLS, "smollm2", "mistral", "gptoss", "gemma4_v10"]
TREE = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "size": {"type": "integer", "minimum": 1, "maximum": 9},
        "note": {"type": ["string", "null"]},
        "leaves": {"type": "array", "items": {"$ref": "#/$defs/Leaf"}, "maxItems": 2},
    },
    "required": ["code", "size", "leaves"],
    "additionalProperties": False,
    "$defs": {"Leaf": {"enum": ["oak", 3, "<|im_end|>", "</s>"]}},
}
PLANT = {"type": "function", "function": {"name": "get", "parameters": TREE, "strict": True}}
TOOLS = [WEATHER | {"function": WEATHER["function"] | {"strict": True}}, CLOCK, PLANT]
FORMAT = {"type": "json_schema", "json_schema": {"name": "tree", "schema": TREE, "strict": True}}
LURES = [
    "</think>",
    "[/THINK]",
    "<tool_call>",
    "<tool_call>\n",
    "[TOOL_CALLS]",
    "</parameter>",
    "\n</parameter>\n",
    '"',
    "}",
    "]",
    "{",
    "<think>",
    "[THINK]",
]


def begin(family, sampling=None, **fields):
    conversation = Conversation.check({"messages": [{"role": "user", "content": "Go"}], **fields})
    return Prompter(text_processor_of(family), Limits(10**6, 10**6)).chat(
        conversation, sampling or SamplingParams()
    )


def matcher_of(family, reply):
    return LLMatcher(lexicon_of(family), reply.request.grammar, log_level=0, limits=PARSER_LIMITS)


def accepts(family, text, **fields):
    """Whether the request's grammar allows each token of the text in turn."""
    matcher = matcher_of(family, begin(family, **fields))
    for token in text_processor_of(family).tokenizer.encode_continuation(text):
        if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
            return False
        matcher.consume_token(token)
    return True


def wander(family, seed, **fields):
    """The reply of a model that picks at random, with a liking for markers and for ending."""
    reply, random, tokenizer = begin(family, **fields), Random(seed), text_processor_of(family).tokenizer
    matcher, plan = matcher_of(family, reply), []
    lures = [*map(tokenizer.encode_continuation, LURES + marker_tokens(family)), [*tokenizer.eos_ids][:1]]
    for _ in range(3000):
        allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.is_error(), matcher.get_error()
        if not (plan and allowed[plan[0]]):
            plan = random.choice(
                [each for each in lures if allowed[each[0]]] * 2 + [[random.choice(np.flatnonzero(allowed))]]
            )
        token, plan = int(plan[0]), plan[1:]
        finish_reason = "stop" if token in tokenizer.eos_ids else None
        delta = reply.advance(RequestOutput("a", [Token(token)], finish_reason=finish_reason))
        # As an engine's does, the matcher also gets any tokens that were inserted to end a thought.
        for each in delta.tokens:
            matcher.consume_token(each.id)
        if delta.finish:
            return reply.whole
    raise AssertionError(reply.whole)


def checked_calls(whole):
    calls = [(part.call.name, json.loads(part.text)) for part in whole.parts if part.call]
    schemas = {
        tool["function"]["name"]: tool["function"].get("parameters", {"maxProperties": 0}) for tool in TOOLS
    }
    for name, arguments in calls:
        jsonschema.validate(arguments, schemas[name])
    return [name for name, _ in calls]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_required_and_named_calls_are_made_with_valid_arguments(family):
    named = {"type": "function", "function": {"name": "get"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    for seed in range(4):
        whole = wander(family, seed, tools=TOOLS, tool_choice="required")
        assert checked_calls(whole) and not whole.text
        assert (
            len(
                checked_calls(
                    wander(family, seed, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
                )
            )
            == 1
        )
        assert checked_calls(wander(family, seed, tools=TOOLS, tool_choice=named)) == ["get"]
        assert set(checked_calls(wander(family, seed, tools=TOOLS, tool_choice=allowed))) == {"get_time"}


@pytest.mark.parametrize("family", FAMILIES)
def test_without_parallel_calls_the_model_may_answer_or_make_one(family):
    replies = [wander(family, seed, tools=[PLANT], parallel_tool_calls=False) for seed in range(24)]
    counts = {len(checked_calls(whole)) for whole in replies}
    assert counts <= {0, 1} and 0 in counts and (1 in counts or family.startswith("llama"))


@pytest.mark.parametrize("thinking", ["none", "high"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_schema_gives_valid_json_as_the_text_after_any_thinking(family, thinking):
    replies = [wander(family, seed, response_format=FORMAT, reasoning_effort=thinking) for seed in range(12)]
    for whole in replies:
        jsonschema.validate(json.loads(whole.text), TREE)
    if thinking == "high":
        assert any(whole.joined("reasoning") for whole in replies) == (family in THINKING + MARKED)
    assert isinstance(json.loads(wander(family, 0, response_format={"type": "json_object"}).text), dict)


@pytest.mark.parametrize("family", FAMILIES)
def test_with_tools_and_a_schema_the_reply_is_one_or_the_other(family):
    for seed in range(8):
        whole = wander(family, seed, tools=[PLANT], response_format=FORMAT)
        assert bool(checked_calls(whole)) != bool(whole.text)
        if whole.text:
            jsonschema.validate(json.loads(whole.text), TREE)


@pytest.mark.parametrize("fields", [{"tool_choice": "required"}, {"tools": [EDIT, PLANT]}])
@pytest.mark.parametrize("family", WITH_TOOLS)
def test_the_grammar_lets_a_model_write_a_call_in_its_own_way_and_tokens(family, fields):
    arguments = {key: value for key, value in ARGUMENTS.items() if key != "dry"}  # one template writes True
    message = {
        "content": "",
        "tool_calls": [{"id": "call00000", "function": {"name": "edit", "arguments": arguments}}],
    }
    text = written_by_template(family, message | ({"reasoning_content": "Hm."} if family in THINKING else {}))
    matcher = matcher_of(family, begin(family, **{"tools": [EDIT, CLOCK]} | fields))
    tokenizer = text_processor_of(family).tokenizer
    for count, token in enumerate(ids := [*tokenizer.encode_continuation(text), min(tokenizer.eos_ids)]):
        assert matcher.compute_bitmask()[token // 8] >> token % 8 & 1, tokenizer.decode(ids[: count + 1])
        matcher.consume_token(token)


def test_whitespace_is_bounded():
    def takes(text):
        ids = text_processor_of("smollm2").tokenizer.encode(text)
        reply = begin("smollm2", response_format={"type": "json_object"})
        return matcher_of("smollm2", reply).try_consume_tokens(ids) == len(ids)

    assert takes('{\n    "a": [\n        1\n    ]\n}') and takes('{"a":1}')
    assert not any(map(takes, ['{"a":  1}', '{"a":\n\n1}', '{"a":\n' + " " * 40, "\n" * 5, '{"a":1} ']))


def test_a_model_left_free_has_no_grammar():
    assert begin("qwen3", tools=[WEATHER]).request.grammar is None
    assert begin("qwen3", tools=[PLANT], tool_choice="none").request.grammar is None


@pytest.mark.parametrize(
    "family", ["qwen3", "qwen3_coder", "llama3_1", "mistral-v13", "gptoss", "gemma4_v10"]
)
def test_the_most_tools_allowed_can_be_enforced(family):
    tools = [{"function": WEATHER["function"] | {"name": f"tool{n}"}} for n in range(limits.MAX_TOOLS)]
    assert wander(family, 0, tools=tools, tool_choice="required", parallel_tool_calls=False).parts[-1].call


def test_what_cannot_be_enforced_is_refused_if_strict_and_otherwise_passed_over():
    unique = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    lookahead = {"type": "object", "properties": {"a": {"type": "string", "pattern": "(?=a)"}}}

    def tools(schema, strict):
        return {
            "tools": [{"function": {"name": "f", "parameters": schema, "strict": strict}}],
            "tool_choice": "required",
        }

    def formatted(schema, strict):
        return {
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
        }

    for fields in (tools(unique, False), tools(lookahead, False), formatted(unique, False)):
        assert wander("qwen2_5", 0, **fields).finish == "stop"
    for fields, words in [
        (tools(unique, True), "tools: .* f: .*uniqueItems"),
        (formatted(unique, True), "response_format: .*uniqueItems"),
        (formatted({"$ref": "http://127.0.0.1:9/a"}, False), "response_format: .*not present"),
        (formatted({"$ref": "#"}, False), "response_format: cannot be enforced"),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            begin("qwen2_5", **fields)
    with pytest.raises(InvalidRequest, match="ignore_eos"):
        begin("qwen2_5", SamplingParams(ignore_eos=True), **formatted(unique, False))


def chained(links):
    steps = {str(n): {"properties": {"a": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(links)}
    return {"$ref": "#/$defs/0", "$defs": steps | {str(links): {}}}


@pytest.mark.parametrize(
    "schema", [chained(5000), {"type": "string", "pattern": "^" + "a?" * 100_000 + "$"}], ids=["deep", "slow"]
)
def test_a_schema_that_would_crash_or_stall_the_compiler_is_refused_and_the_next_is_served(schema):
    def formatted(schema):
        return {"response_format": {"type": "json_object", "schema": schema}}

    with pytest.raises(
        InvalidRequest, match=r"response_format: .* too deep, or compiling it takes more than"
    ):
        begin("smollm2", **formatted(schema))
    guide = GrammarCompiler(lexicon_of("smollm2"), 1).new_matcher(
        begin("smollm2", **formatted(chained(900))).request.grammar
    )
    assert guide.prepare([], [[]])
    guide.compute_masks()
    assert guide.mask([], [])


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "gptoss", "gemma4_v10"])
def test_arguments_behind_references_are_enforced(family):
    inner = {
        "type": "object",
        "properties": {"n": {"$ref": "urn:a#/$defs/N"}},
        "required": ["n"],
        "additionalProperties": False,
    }
    schema = {"$id": "urn:a", "$ref": "#/$defs/All", "$defs": {"All": inner, "N": {"const": 7}}}
    whole = wander(
        family, 0, tools=[{"function": {"name": "f", "parameters": schema}}], tool_choice="required"
    )
    assert json.loads(whole.parts[-1].text) == {"n": 7}
