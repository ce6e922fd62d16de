"""JSON schemas as parts of a grammar."""

import json
from typing import Any
from urllib.parse import unquote

from cluster.validation import Json

# One space, or a new line with its indent. Unbounded, a model may write whitespace for ever.
_WHITESPACE = r"( |\n[ \t]{0,32})"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaped(text: str) -> str:
    """As part of a JSON string."""
    return literal(text)[1:-1]


def resolved(reference: Any, root: Json) -> Any:
    """What a reference points to within the root schema, or None."""
    if not isinstance(reference, str):
        return None
    target: Any = root
    for step in reference.partition("#")[2].split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target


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
