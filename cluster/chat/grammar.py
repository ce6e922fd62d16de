"""The grammar that holds a response to its tools and its format. Any thinking comes first, and is free."""

import json

from cluster import limits
from cluster.chat.checker import fault_of, fault_of_schema
from cluster.chat.conversation import Conversation, CustomFunction, Function, JsonSchema
from cluster.chat.json_calls import BARE
from cluster.chat.relaxing import ALL_KEYWORDS, VALID_KEYWORDS, relaxed
from cluster.chat.schemas import json_rule, literal
from cluster.chat.syntax import CallSyntax
from cluster.chat.template import Thinking
from cluster.validation import Json
from engine.core.errors import InvalidRequest, unsupported_grammar
from engine.core.sizes import format_size

_ANY_OBJECT: Json = {"type": "object"}
_NAMELESS_OBJECT: Json = {"type": "object", "properties": {"name": False}}
_COMPOSING = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "patternProperties"}
_TERMINALS = ["ANY: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]


def json_grammar(wanted: JsonSchema, thinking: Thinking | None = None) -> str:
    return _joined(thinking, ["answer: SPACE? json", f"json: {json_rule(_enforceable(wanted))}"])


def chat_grammar(conversation: Conversation, syntax: CallSyntax, thinking: Thinking | None) -> str | None:
    """None if the request leaves the model free."""
    if thinking and not thinking.is_allowed:
        thinking = None
    choice = conversation.tool_choice
    functions = list(conversation.callable.values())
    wanted = conversation.response_format.wanted
    if not functions:
        return json_grammar(wanted, thinking) if wanted else None
    is_required = choice.mode == "required"
    is_strict = any(each.strict for each in functions)
    if not (is_required or wanted or choice.names or is_strict):
        return None

    if custom := conversation.forced_custom_tool:
        grammar = _custom_input_grammar(custom, thinking)
    else:
        held = [
            each.model_copy(update={"parameters": _arguments(each, syntax, is_required)})
            for each in functions
        ]
        many = conversation.max_calls != 1
        if is_required or wanted:
            answer = _enforceable(wanted) if wanted and not is_required else None
            rules = _calls_or_json(held, syntax, many, answer)
        elif syntax is BARE:
            rules = _bare_call_or_prose(held, is_strict, thinking)
        else:
            rules = _calls_after_prose(held, syntax, many, thinking)
        grammar = _joined(thinking, rules)
    if len(grammar) > limits.GRAMMAR_BYTES:
        raise InvalidRequest("tools", f"their schemas come to more than {format_size(limits.GRAMMAR_BYTES)}")
    if fault := fault_of(grammar, "tools"):
        raise unsupported_grammar(fault, "tools")
    return grammar


def _calls_or_json(
    functions: list[Function], syntax: CallSyntax, many: bool, answer: Json | None
) -> list[str]:
    if syntax is BARE:
        rules = BARE.rules(functions, many, [] if answer is None else [answer])
        return [f"answer: (SPACE | {literal(BARE.preamble)})? calls", *rules]
    rules = [f"opening[lazy]: SPACE? {literal(_call_start(syntax))}", *syntax.rules(functions, many)]
    if answer is None:
        return ["answer: opening calls", *rules]
    return ["answer: opening calls | SPACE? json", f"json: {json_rule(answer)}", *rules]


def _bare_call_or_prose(functions: list[Function], is_strict: bool, thinking: Thinking | None) -> list[str]:
    # Any object will do as an answer, unless it could pass for a strict function's call.
    answer = _NAMELESS_OBJECT if is_strict else _ANY_OBJECT
    preamble = literal(BARE.preamble)
    return [
        f"answer: (SPACE | {preamble})? calls | PROSE?",
        rf'PROSE: NO_THOUGHT & ~(/\s*/ "{{" ANY) & ~(ANY {preamble} ANY)',
        _no_thought(thinking),
        *BARE.rules(functions, False, [answer]),
    ]


def _calls_after_prose(
    functions: list[Function], syntax: CallSyntax, many: bool, thinking: Thinking | None
) -> list[str]:
    """The opener alone, as a word in a sentence, forces no call.

    Prose may follow calls, since they may be examples in a code fence. The parser tells which they are.
    """
    prose = "PROSE: /(?s:.+)/"
    if syntax.first_tokens:
        # A call that began without its new line would escape the grammar.
        starts = " | ".join(literal(token[0]) for token in syntax.first_tokens)
        prose += rf" & ~(ANY {literal(syntax.opener)} (/[ \t\r]*/ ({starts}) | /[ \t\r]+\n/) ANY)"
    return [
        "answer: first_opening calls (opening calls)* PROSE? | FIRST_PROSE?",
        prose,
        "FIRST_PROSE: PROSE & NO_THOUGHT",
        f"first_opening[lazy]: FIRST_PROSE & (ANY {literal(_call_start(syntax))})",
        f"opening[lazy]: PROSE & (ANY {literal(_call_start(syntax))})",
        _no_thought(thinking),
        *syntax.rules(functions, many),
    ]


def _call_start(syntax: CallSyntax) -> str:
    return f"{syntax.opener}\n" if syntax.first_tokens else syntax.opener


def _no_thought(thinking: Thinking | None) -> str:
    """Any text that does not open a thought."""
    if thinking is None:
        return "NO_THOUGHT: /(?s:.+)/"
    return rf"NO_THOUGHT: /(?s:.+)/ & ~(/\s*/ {literal(thinking.opener)} ANY)"


def _custom_input_grammar(function: CustomFunction, thinking: Thinking | None) -> str:
    """The tool's grammar stays a separate one, so that its names cannot clash with ours."""
    # The parser takes any whitespace after a thought for the marker's.
    own = _joined(thinking, ["answer: @input"], after_thought="SPACE? ")
    grammars = [
        {"lark_grammar": own},
        {"name": "input", "lark_grammar": function.grammar or "start: /(?s:.*)/"},
    ]
    return json.dumps({"grammars": grammars})


def _joined(thinking: Thinking | None, rules: list[str], after_thought: str = "") -> str:
    if thinking is None:
        return "\n".join(["start: answer", *_TERMINALS, *rules])
    if thinking.begun:
        start = f"start: thought {after_thought}answer"
        thought = f"thought[lazy]: ANY {literal(thinking.closer)}"
    else:
        start = f"start: (thought {after_thought})? answer"
        thought = f"thought[lazy]: SPACE? {literal(thinking.opener)} ANY {literal(thinking.closer)}"
    return "\n".join([start, thought, *_TERMINALS, *rules])


def _enforceable(wanted: JsonSchema) -> Json:
    schema = wanted.definition
    if not wanted.strict:
        schema = relaxed(schema, "response_format", VALID_KEYWORDS)
    if fault := fault_of_schema(schema, "response_format", wanted.strict):
        raise unsupported_grammar(fault, "response_format")
    return schema


def _arguments(function: Function, syntax: CallSyntax, is_required: bool) -> Json:
    """A grammar fixes the order of keys, so a call that the model chose to make keeps its freedom."""
    if not (function.strict or is_required):
        return _ANY_OBJECT
    schema = function.parameters | _ANY_OBJECT
    if ("properties" in schema or not function.parameters) and not schema.keys() & _COMPOSING:
        # A function takes only the parameters that it lists.
        schema = {"additionalProperties": False} | schema
    if function.strict:
        fault = fault_of_schema(schema, "tools", strict=True) or syntax.check_strict(schema)
        if fault:
            raise unsupported_grammar(f"{function.name}: {fault}", "tools")
        return schema
    schema = relaxed(schema, "tools", ALL_KEYWORDS)
    if fault_of_schema(schema, "tools"):
        # No single keyword is to blame. The finished call is still checked against them all.
        return _ANY_OBJECT
    return schema
