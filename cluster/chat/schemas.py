"""Helpers that put JSON schemas and strings into a Lark grammar."""

import json
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from cluster import limits
from cluster.validation import Json
from engine.core.errors import unsupported_grammar

# This allows one space, or a newline and its indent. Without a bound, a model may write
# whitespace forever.
_WHITESPACE = r"( |\n[ \t]{0,32})"


def quote(text: str) -> str:
    """Returns the text as a string literal, which is valid in both JSON and Lark."""
    return json.dumps(text, ensure_ascii=False)


def escape(text: str) -> str:
    """Returns the text as it is written between the quotes of a JSON string."""
    return quote(text)[1:-1]


def resolve_ref(reference: Any, root: Json) -> Any:
    """Returns the target of a `$ref` within the root schema, or None if there is none."""
    if not isinstance(reference, str):
        return None
    target: Any = root
    for step in reference.partition("#")[2].split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target


def json_rule(schema: Json, strict: bool = False) -> str:
    """Returns the Lark expression for a schema.

    Unless `strict` is set, llguidance ignores the keywords that it lacks, and reads oneOf as anyOf.
    """
    options = {"whitespace_pattern": _WHITESPACE, "lenient": not strict, "coerce_one_of": not strict}
    return f"%json {json.dumps(schema | {'x-guidance': options}, ensure_ascii=False)}"


def embedded_json_rule(schema: Json, root: Json) -> str:
    """Returns the Lark expression for a part of the root schema. It holds the root if it refers to it."""
    relocated = relocate_schema(schema | {"$id": root.get("$id", "")}, "#/$defs/root")
    if "$ref" in json.dumps(relocated):
        relocated["$defs"] = {"root": relocate_schema(root, "#/$defs/root")}
    return json_rule(relocated)


def bounded_rules(rules: Iterable[str]) -> Iterator[str]:
    """Yields the rules of tools, and raises as soon as their copies of root schemas make them too large."""
    grammar_bytes = 0
    for rule in rules:
        grammar_bytes += len(rule)
        if grammar_bytes > limits.MAX_GRAMMAR_BYTES:
            raise unsupported_grammar("too many parameters refer to definitions", "tools")
        yield rule


def relocate_schema(schema: Json, pointer: str) -> Json:
    """Returns a copy whose references still work when it is embedded at this JSON pointer."""
    schema_id = str(schema.get("$id", ""))

    def rewrite(value: Any) -> Any:
        if isinstance(value, list):
            return [rewrite(item) for item in value]
        if not isinstance(value, dict):
            return value
        rewritten = {key: rewrite(item) for key, item in value.items()}
        reference = value.get("$ref")
        if isinstance(reference, str):
            reference = reference.removeprefix(schema_id) or "#"
            if reference == "#" or reference.startswith("#/"):
                rewritten["$ref"] = pointer + reference.removeprefix("#")
        return rewritten

    relocated: Json = rewrite(schema)
    for root_keyword in ("$id", "$schema", "x-guidance"):
        relocated.pop(root_keyword, None)
    return relocated
