"""Builds the Lark grammar that enforces a chat's tools and response format.

Every grammar has an `answer` rule, which any reasoning precedes without constraints.
"""

import json

from cluster import limits
from cluster.chat.call_format import ToolCallFormat
from cluster.chat.checker import find_grammar_error, find_schema_error
from cluster.chat.conversation import Conversation, CustomFunction, Function, JsonSchema
from cluster.chat.harmony import HARMONY
from cluster.chat.json_calls import LLAMA_JSON
from cluster.chat.reasoning import ReasoningFormat
from cluster.chat.schemas import json_rule, quote
from cluster.chat.unsupported_keywords import (
    DROPPABLE_IN_RESPONSE_FORMAT,
    DROPPABLE_IN_TOOLS,
    drop_unsupported_keywords,
)
from cluster.validation import Json
from engine.core.errors import InvalidRequest, unsupported_grammar
from engine.core.sizes import format_size

_ANY_OBJECT: Json = {"type": "object"}
_OBJECT_WITHOUT_NAME: Json = {"type": "object", "properties": {"name": False}}
# A schema with one of these may allow keys that its `properties` does not list.
_COMPOSITION_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "patternProperties"}
_TERMINALS = ["ANY: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]


def build_json_grammar(output_schema: JsonSchema, reasoning: ReasoningFormat | None = None) -> str:
    schema = _enforceable_output_schema(output_schema)
    rules = [f"answer: {_answer_header(reasoning)}SPACE? json", f"json: {json_rule(schema)}"]
    return _assemble(reasoning, rules)


def build_chat_grammar(
    conversation: Conversation, call_format: ToolCallFormat, reasoning: ReasoningFormat | None
) -> str | None:
    """Returns None if the request does not constrain the output."""
    functions = conversation.callable_functions.values()
    output_schema = conversation.response_format.output_schema
    if not functions:
        return build_json_grammar(output_schema, reasoning) if output_schema else None

    tool_choice = conversation.tool_choice
    has_strict_function = any(function.strict for function in functions)
    if not (tool_choice.mode == "required" or tool_choice.names or output_schema or has_strict_function):
        return None

    custom_tool = conversation.forced_custom_tool
    if custom_tool:
        grammar = _custom_tool_grammar(custom_tool, reasoning)
    else:
        grammar = _assemble(reasoning, _tool_rules(conversation, call_format, reasoning))

    if len(grammar) > limits.MAX_GRAMMAR_BYTES:
        max_size = format_size(limits.MAX_GRAMMAR_BYTES)
        raise InvalidRequest("tools", f"their schemas come to more than {max_size}")
    error = find_grammar_error(grammar, "tools")
    if error:
        raise unsupported_grammar(error, "tools")
    return grammar


def _tool_rules(
    conversation: Conversation, call_format: ToolCallFormat, reasoning: ReasoningFormat | None
) -> list[str]:
    requires_call = conversation.tool_choice.mode == "required"
    allows_many_calls = conversation.max_calls != 1
    output_schema = conversation.response_format.output_schema

    functions = []
    for function in conversation.callable_functions.values():
        parameters = _enforceable_parameters(function, call_format, requires_call)
        functions.append(function.model_copy(update={"parameters": parameters}))

    if requires_call:
        return _calls_or_json_rules(functions, call_format, allows_many_calls, reasoning, answer_schema=None)
    if output_schema:
        answer_schema = _enforceable_output_schema(output_schema)
        return _calls_or_json_rules(functions, call_format, allows_many_calls, reasoning, answer_schema)
    if call_format is HARMONY:
        return HARMONY.call_or_prose_rules(functions)
    if call_format is LLAMA_JSON:
        return _llama_call_or_prose_rules(functions, reasoning)
    return _prose_and_calls_rules(functions, call_format, allows_many_calls, reasoning)


def _calls_or_json_rules(
    functions: list[Function],
    call_format: ToolCallFormat,
    allows_many_calls: bool,
    reasoning: ReasoningFormat | None,
    answer_schema: Json | None,
) -> list[str]:
    """Returns rules that allow calls or, if there is an `answer_schema`, a JSON answer."""
    if call_format is LLAMA_JSON:
        answer_schemas = [] if answer_schema is None else [answer_schema]
        return [
            f"answer: (SPACE | {quote(LLAMA_JSON.ignored_prefix)})? calls",
            *LLAMA_JSON.grammar_rules(functions, allows_many_calls, answer_schemas),
        ]

    calls = "calls"
    rules = call_format.grammar_rules(functions, allows_many_calls)
    if call_format.start_marker:
        calls = "opening calls"
        rules.append(f"opening[lazy]: SPACE? {_call_start_literal(call_format)}")
    if answer_schema is None:
        return [f"answer: {calls}", *rules]
    answer = f"answer: {calls} | {_answer_header(reasoning)}SPACE? json"
    return [answer, f"json: {json_rule(answer_schema)}", *rules]


def _llama_call_or_prose_rules(functions: list[Function], reasoning: ReasoningFormat | None) -> list[str]:
    # The answer may be any JSON object, unless it could pass for a call to a strict function.
    has_strict_function = any(function.strict for function in functions)
    answer_schema = _OBJECT_WITHOUT_NAME if has_strict_function else _ANY_OBJECT
    prefix = quote(LLAMA_JSON.ignored_prefix)
    return [
        f"answer: (SPACE | {prefix})? calls | PROSE?",
        rf'PROSE: NOT_REASONING & ~(/\s*/ "{{" ANY) & ~(ANY {prefix} ANY)',
        _not_reasoning_terminal(reasoning),
        *LLAMA_JSON.grammar_rules(functions, allows_many_calls=False, answer_schemas=[answer_schema]),
    ]


def _prose_and_calls_rules(
    functions: list[Function],
    call_format: ToolCallFormat,
    allows_many_calls: bool,
    reasoning: ReasoningFormat | None,
) -> list[str]:
    """Returns rules that allow prose around calls.

    A start marker in the middle of a sentence does not force a call. Prose may follow
    calls, because they may be examples in a code fence. The parser tells those apart.
    """
    prose_terminal = "PROSE: /(?s:.+)/"
    if call_format.body_starts:
        # Without this, a call with no newline after its start marker would count as prose.
        marker = quote(call_format.start_marker)
        first_characters = " | ".join(quote(start[0]) for start in call_format.body_starts)
        prose_terminal += rf" & ~(ANY {marker} (/[ \t\r]*/ ({first_characters}) | /[ \t\r]+\n/) ANY)"

    call_start = _call_start_literal(call_format)
    return [
        "answer: first_opening calls (opening calls)* PROSE? | FIRST_PROSE?",
        prose_terminal,
        "FIRST_PROSE: PROSE & NOT_REASONING",
        f"first_opening[lazy]: FIRST_PROSE & (ANY {call_start})",
        f"opening[lazy]: PROSE & (ANY {call_start})",
        _not_reasoning_terminal(reasoning),
        *call_format.grammar_rules(functions, allows_many_calls),
    ]


def _call_start_literal(call_format: ToolCallFormat) -> str:
    if call_format.body_starts:
        return quote(f"{call_format.start_marker}\n")
    return quote(call_format.start_marker)


def _answer_header(reasoning: ReasoningFormat | None) -> str:
    """Returns the start of a rule for an answer that is not a call."""
    return f"{quote(reasoning.answer_header)} " if reasoning and reasoning.has_channels else ""


def _not_reasoning_terminal(reasoning: ReasoningFormat | None) -> str:
    """Returns a terminal for any text that does not begin with the reasoning's start marker."""
    if reasoning is None or not reasoning.is_allowed:
        return "NOT_REASONING: /(?s:.+)/"
    return rf"NOT_REASONING: /(?s:.+)/ & ~(/\s*/ {quote(reasoning.start_marker)} ANY)"


def _custom_tool_grammar(function: CustomFunction, reasoning: ReasoningFormat | None) -> str:
    """Nests the tool's grammar as a separate one, so that its rule names cannot clash with ours."""
    # The parser drops whitespace after the reasoning, so that is not part of the tool's input.
    rules = [f"answer: {_answer_header(reasoning)}@input"]
    outer_grammar = _assemble(reasoning, rules, after_reasoning="SPACE? ")
    grammars = [
        {"lark_grammar": outer_grammar},
        {"name": "input", "lark_grammar": function.grammar or "start: /(?s:.*)/"},
    ]
    return json.dumps({"grammars": grammars})


def _assemble(reasoning: ReasoningFormat | None, rules: list[str], after_reasoning: str = "") -> str:
    """Returns a whole grammar, given rules that define `answer`."""
    if reasoning is not None and reasoning.has_channels:
        after_reasoning = f"{quote(reasoning.next_message)} "
    if reasoning is None or not reasoning.is_allowed:
        start_rules = ["start: answer"]
    elif reasoning.is_open:
        start_rules = [
            f"start: reasoning {after_reasoning}answer",
            f"reasoning[lazy]: ANY {quote(reasoning.end_marker)}",
        ]
    else:
        start_rules = [
            f"start: (reasoning {after_reasoning})? answer",
            f"reasoning[lazy]: SPACE? {quote(reasoning.start_marker)} ANY {quote(reasoning.end_marker)}",
        ]
    return "\n".join([*start_rules, *_TERMINALS, *rules])


def _enforceable_output_schema(output_schema: JsonSchema) -> Json:
    """Returns the part of the schema that llguidance can enforce. A strict schema stays whole."""
    schema = output_schema.definition
    if not output_schema.strict:
        schema = drop_unsupported_keywords(schema, "response_format", DROPPABLE_IN_RESPONSE_FORMAT)
    error = find_schema_error(schema, "response_format", output_schema.strict)
    if error:
        raise unsupported_grammar(error, "response_format")
    return schema


def _enforceable_parameters(function: Function, call_format: ToolCallFormat, requires_call: bool) -> Json:
    """Returns the schema that the grammar enforces on a function's arguments."""
    if not (function.strict or requires_call):
        # A grammar would fix the order of the keys, so an optional call is left free.
        return _ANY_OBJECT

    schema = function.parameters | _ANY_OBJECT
    lists_parameters = "properties" in schema or not function.parameters
    if lists_parameters and _COMPOSITION_KEYWORDS.isdisjoint(schema):
        # A function takes only the parameters that it lists.
        schema = {"additionalProperties": False} | schema

    if function.strict:
        error = find_schema_error(schema, "tools", strict=True) or call_format.find_unenforceable(schema)
        if error:
            raise unsupported_grammar(f"{function.name}: {error}", "tools")
        return schema

    schema = drop_unsupported_keywords(schema, "tools", DROPPABLE_IN_TOOLS)
    if find_schema_error(schema, "tools"):
        # No single keyword causes the error. The finished call is still validated in full.
        return _ANY_OBJECT
    return schema
