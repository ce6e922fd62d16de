"""The Lark rules that hold a call to its function's schema."""

import json
from collections.abc import Iterator, Sequence

from cluster import limits
from cluster.chat.conversation import Function
from cluster.chat.schemas import json_rule, literal, moved
from cluster.chat.xml_calls.parameters import Parameters, Value, Variant
from cluster.validation import Json
from engine.core.errors import unsupported_grammar

_CLOSER = "\n</parameter>\n"
_SHARED_RULES = [
    # A string ends at the first closing tag that ends a line, unless that is in an example of a call.
    r'IN_EXAMPLE: (ANY "\n")? "<function=" /[^<>\n]+>\n<parameter=/ (ANY & ~(ANY "</function>" ANY))',
    r'raw[lazy]: (ANY "</parameter>\n") & ~IN_EXAMPLE',
    r"any: /<parameter=[^>\n]{1,256}>\n/ raw",
]


def call_rules(functions: Sequence[Function], many: bool) -> list[str]:
    more = r' ("\n<tool_call>\n" call)*' if many else ""
    choices = " | ".join(f"function{number}" for number in range(len(functions)))
    rules = [f"calls: call{more}", rf'call: ({choices}) "</function>\n</tool_call>"', *_SHARED_RULES]
    size = 0
    for number, function in enumerate(functions):
        for rule in _function_rules(f"function{number}", function):
            rules.append(rule)
            size += len(rule)
            if size > limits.GRAMMAR_BYTES:
                raise unsupported_grammar("too many parameters refer to definitions", "tools")
    return rules


def _function_rules(name: str, function: Function) -> Iterator[str]:
    parameters = Parameters(function)
    variant_names = [f"{name}_{number}" for number in range(len(parameters.variants))]
    opening = literal(f"<function={function.name}>\n")
    yield f"{name}: {opening} ({' | '.join(variant_names)})"
    for variant_name, variant in zip(variant_names, parameters.variants, strict=True):
        yield from _variant_rules(variant_name, variant, parameters)


def _variant_rules(name: str, variant: Variant, parameters: Parameters) -> Iterator[str]:
    keys = [key for key, schema in variant.properties.items() if schema is not False]
    keys += sorted(variant.required - variant.properties.keys())
    sequence = []
    for number, key in enumerate(keys):
        opening = literal(f"<parameter={key}>\n")
        yield f"{name}_{number}: {opening} {_value_rule(parameters.value(key, variant), parameters.root)}"
        sequence.append(f"{name}_{number}" if key in variant.required else f"{name}_{number}?")
    if not variant.properties and variant.others is not False:
        sequence.append("any*")
    yield f"{name}: {' '.join(sequence) or literal('')}"


def _value_rule(value: Value, root: Json) -> str:
    if value.is_json:
        schema = moved(value.schema | {"$id": root.get("$id", "")}, "#/$defs/root")
        if "$ref" in json.dumps(schema):
            schema["$defs"] = {"root": moved(root, "#/$defs/root")}
        return f"{json_rule(schema)} {literal(_CLOSER)}"
    if value.words:
        return f"({' | '.join(literal(word + _CLOSER) for word in value.words)})"
    return "raw"
