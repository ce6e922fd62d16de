"""JSON schemas as parts of a grammar."""

import json
from functools import cache, lru_cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from cluster.validation import Json
from engine.guide import LIMITS

# One space, or a new line with its indent. Unbounded, a model may write whitespace for ever.
_WHITESPACE = r"( |\n[ \t]{0,32})"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: Json, strict: bool = False) -> str:
    """Unless `strict`, keywords that llguidance lacks are passed over, and oneOf is read as anyOf."""
    options = {"whitespace_pattern": _WHITESPACE, "lenient": not strict, "coerce_one_of": not strict}
    return f"%json {json.dumps(schema | {'x-guidance': options}, ensure_ascii=False)}"


def moved(schema: Json, pointer: str) -> Json:
    """The schema as it must read at this place in another, for its references to find their targets."""

    def rewritten(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(rewritten, value))
        if not isinstance(value, dict):
            return value
        target = value.get("$ref")
        is_local = isinstance(target, str) and target[:2] in ("#", "#/")
        members = {key: rewritten(member) for key, member in value.items()}
        return members | {"$ref": f"{pointer}{value['$ref'][1:]}"} if is_local else members

    return {
        key: value for key, value in rewritten(schema).items() if key not in ("$id", "$schema", "x-guidance")
    }


def fault_of(grammar: str) -> str:
    """Why no reply could follow the grammar, if that is so. Other threads run meanwhile."""
    matcher = LLMatcher(_bytes_only(), grammar, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    return matcher.get_error()


def fault_of_schema(schema: Json, strict: bool) -> str:
    return _remembered_fault(f"start: {json_rule(schema, strict)}")


# An agent sends the same tools with every turn.
_remembered_fault = lru_cache(256)(fault_of)


@cache
def _bytes_only() -> LLTokenizer:
    return LLTokenizer("byte")
