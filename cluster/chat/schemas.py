"""JSON schemas as parts of a grammar."""

import json
from typing import Any

from cluster.validation import Json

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
        target = target.removeprefix(str(schema.get("$id", ""))) or "#" if isinstance(target, str) else None
        members = {key: rewritten(member) for key, member in value.items()}
        return members | {"$ref": pointer + target[1:]} if target and target[:2] in ("#", "#/") else members

    return {
        key: value for key, value in rewritten(schema).items() if key not in ("$id", "$schema", "x-guidance")
    }
