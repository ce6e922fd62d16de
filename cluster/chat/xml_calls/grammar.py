"""Builds the Lark rules that make an XML call follow its function's schema."""

from collections.abc import Iterator, Sequence

from cluster.chat.conversation import Function
from cluster.chat.parameters import ArgumentsVariant, FunctionParameters, ParameterType
from cluster.chat.schemas import bounded_rules, embedded_json_rule, quote
from cluster.validation import Json

_CLOSING_TAG = "\n</parameter>\n"
_SHARED_RULES = [
    # A string ends at the first closing tag that ends a line, unless that is in an example of a call.
    r'IN_EXAMPLE: (ANY "\n")? "<function=" /[^<>\n]+>\n<parameter=/ (ANY & ~(ANY "</function>" ANY))',
    r'raw[lazy]: (ANY "</parameter>\n") & ~IN_EXAMPLE',
    r"any: /<parameter=[^>\n]{1,256}>\n/ raw",
]


def call_rules(functions: Sequence[Function], allows_many_calls: bool) -> list[str]:
    more_calls = r' ("\n<tool_call>\n" call)*' if allows_many_calls else ""
    choices = " | ".join(f"function{index}" for index in range(len(functions)))
    rules = [f"calls: call{more_calls}", rf'call: ({choices}) "</function>\n</tool_call>"', *_SHARED_RULES]
    function_rules = (
        rule
        for index, function in enumerate(functions)
        for rule in _function_rules(f"function{index}", function)
    )
    return [*rules, *bounded_rules(function_rules)]


def _function_rules(name: str, function: Function) -> Iterator[str]:
    parameters = FunctionParameters(function)
    variant_names = [f"{name}_{index}" for index in range(len(parameters.variants))]
    opening = quote(f"<function={function.name}>\n")
    yield f"{name}: {opening} ({' | '.join(variant_names)})"
    for variant_name, variant in zip(variant_names, parameters.variants, strict=True):
        yield from _variant_rules(variant_name, variant, parameters)


def _variant_rules(name: str, variant: ArgumentsVariant, parameters: FunctionParameters) -> Iterator[str]:
    keys = [key for key, schema in variant.properties.items() if schema is not False]
    keys += sorted(variant.required - variant.properties.keys())
    sequence = []
    for index, key in enumerate(keys):
        opening = quote(f"<parameter={key}>\n")
        value_rule = _value_rule(parameters.parameter_type(key, variant), parameters.root)
        rule_name = f"{name}_{index}"
        yield f"{rule_name}: {opening} {value_rule}"
        sequence.append(rule_name if key in variant.required else f"{rule_name}?")
    if not variant.properties and variant.additional_properties is not False:
        sequence.append("any*")
    yield f"{name}: {' '.join(sequence) or quote('')}"


def _value_rule(parameter: ParameterType, root: Json) -> str:
    if parameter.is_json:
        return f"{embedded_json_rule(parameter.schema, root)} {quote(_CLOSING_TAG)}"
    if parameter.allowed_strings:
        alternatives = " | ".join(quote(string + _CLOSING_TAG) for string in parameter.allowed_strings)
        return f"({alternatives})"
    return "raw"
