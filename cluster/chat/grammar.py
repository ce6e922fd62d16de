"""The grammar that holds a reply to its tools and its format. Any thinking comes first, and is free."""

from cluster import limits
from cluster.chat.checker import fault_of
from cluster.chat.conversation import Conversation, Function, JsonSchema
from cluster.chat.json_calls import BARE
from cluster.chat.schemas import json_rule, literal
from cluster.chat.syntax import CallSyntax
from cluster.chat.template import Thinking
from cluster.validation import Json
from engine.core.errors import InvalidRequest, unfit_grammar
from engine.core.sizes import format_size

_ANY_OBJECT: Json = {"type": "object"}
_NAMELESS_OBJECT: Json = {"type": "object", "properties": {"name": False}}
_COMPOSING = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
_TERMINALS = ["ANY: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]


def json_grammar(wanted: JsonSchema, thinking: Thinking | None = None) -> str:
    return _joined(thinking, ["answer: SPACE? json", f"json: {json_rule(_checked(wanted))}"])


def chat_grammar(conversation: Conversation, syntax: CallSyntax, thinking: Thinking | None) -> str | None:
    """None if the request leaves the model free."""
    choice, functions = conversation.tool_choice, conversation.callable
    wanted = conversation.response_format.wanted
    if not functions:
        return json_grammar(wanted, thinking) if wanted else None
    required, many = choice.mode == "required", conversation.parallel_tool_calls and not choice.once
    strict = any(each.strict for each in functions.values())
    if many and not (required or wanted or choice.names or strict):
        return None

    held = [f.model_copy(update={"parameters": _arguments(f, syntax, required)}) for f in functions.values()]
    answer, prose = _checked(wanted) if wanted and not required else None, not (required or wanted)
    opener, shunned = literal(syntax.opener), [literal(thinking.opener)] if thinking else []
    if syntax is BARE:
        shunned += ['"{"', literal(BARE.preamble)]
        if prose:  # then any object will do, unless it could pass for a strict function's call
            answer = _NAMELESS_OBJECT if strict else _ANY_OBJECT
        rules = BARE.rules(held, many, [] if answer is None else [answer])
        options = [f"(SPACE | {literal(BARE.preamble)})? calls"]
    else:
        rules = [*syntax.rules(held, many), f"opening[lazy]: {'PROSE' if prose else 'SPACE'}? {opener}"]
        options = ["opening calls"]
        if answer is not None:
            options.append("SPACE? json")
            rules.append(f"json: {json_rule(answer)}")
    if prose:
        options.append("PROSE?")
        rules.append("PROSE: /(?s:.+)/" + (rf" & ~(/\s*/ ({' | '.join(shunned)}) ANY)" if shunned else ""))
    grammar = _joined(thinking, [f"answer: {' | '.join(options)}", *rules])
    if len(grammar) > limits.GRAMMAR_BYTES:
        raise InvalidRequest("tools", f"their schemas come to more than {format_size(limits.GRAMMAR_BYTES)}")
    if fault := fault_of(grammar, "tools"):
        raise unfit_grammar(fault, "tools")
    return grammar


def _joined(thinking: Thinking | None, rules: list[str]) -> str:
    if thinking is None:
        return "\n".join(["start: answer", *_TERMINALS, *rules])
    opening = "" if thinking.begun else f"SPACE? {literal(thinking.opener)} "
    thought = f"thought[lazy]: {opening}ANY {literal(thinking.closer)}"
    return "\n".join([f"start: thought{'' if thinking.begun else '?'} answer", thought, *_TERMINALS, *rules])


def _checked(wanted: JsonSchema) -> Json:
    if fault := fault_of(f"start: {json_rule(wanted.definition, wanted.strict)}", "response_format"):
        raise unfit_grammar(fault, "response_format")
    return wanted.definition


def _arguments(function: Function, syntax: CallSyntax, required: bool) -> Json:
    """A grammar fixes the order of keys, so a call that the model chose to make keeps its freedom."""
    if not (function.strict or required):
        return _ANY_OBJECT
    schema = function.parameters | _ANY_OBJECT
    if ("properties" in schema or not function.parameters) and not schema.keys() & _COMPOSING:
        # A function takes only the parameters that it lists.
        schema = {"additionalProperties": False} | schema
    fault = fault_of(f"start: {json_rule(schema, function.strict)}", "tools")
    if function.strict and (fault := fault or syntax.check_strict(schema) or ""):
        raise unfit_grammar(f"{function.name}: {fault}", "tools")
    return _ANY_OBJECT if fault else schema
