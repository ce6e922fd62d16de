"""The base of everything that a client sends."""

from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from cluster import limits
from engine.core.errors import InvalidRequest

Json = dict[str, Any]
Label = Annotated[str, Field(max_length=limits.LABEL_CHARACTERS)]


class Checked(BaseModel):
    """Types are strict, null means absent, and a fault is reported by its field's path."""

    model_config = ConfigDict(strict=True)

    misplaced: ClassVar[dict[str, str]] = {}
    """Names that clients take from another API, each with ours. One is refused unless ours is there too."""

    @classmethod
    def check(cls, data: Json) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            path = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.40}" for key in first["loc"])
            if isinstance(cause := first.get("ctx", {}).get("error"), InvalidRequest):
                raise InvalidRequest(
                    f"{path}.{cause.field}"[1:].rstrip("."), cause.problem, cause.code
                ) from None
            raise InvalidRequest(path[1:] or "body", first["msg"].removeprefix("Value error, ")) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data

    @model_validator(mode="before")
    @classmethod
    def _refuse_misplaced(cls, data: Any) -> Any:
        for name, own_name in cls.misplaced.items():
            if isinstance(data, dict) and data.get(name) and not data.get(own_name):
                raise unsupported(name, f"is not read here; use {own_name}")
        return data


def _list_types(schema: Json, model: Any) -> None:
    schema["properties"]["type"]["enum"] = list(model.read)


class Typed(Checked):
    """A block, an item or a tool. A type that is neither read nor passed over is refused by name."""

    model_config = ConfigDict(json_schema_extra=_list_types)

    read: ClassVar[tuple[str, ...]]
    passed_over: ClassVar[tuple[str, ...]] = ()
    """Patterns of the types that hold nothing for the model. Only the type of such a one is kept."""

    @model_validator(mode="before")
    @classmethod
    def _only_what_is_read(cls, data: Any) -> Any:
        kind = data.get("type") if isinstance(data, dict) else None
        if not isinstance(kind, str) or kind in cls.read:
            return data
        if any(fnmatchcase(kind, pattern) for pattern in cls.passed_over):
            return {"type": kind}
        raise unsupported("type", f"{kind!r:.40} is not supported")


def unsupported(field: str, problem: str = "is not supported") -> InvalidRequest:
    """Inside a validator, `field` is relative to what is being validated, and may be empty."""
    return InvalidRequest(field, problem, code="unsupported_parameter")


def parse_json(text: str | bytes | bytearray, allow_nan: bool = False) -> Any:
    """Raises ValueError with what is wrong."""
    try:
        value = from_json(text, allow_inf_nan=allow_nan)
    except ValueError as error:
        if "recursion limit" not in str(error):
            raise ValueError(f"is not valid JSON: {error}") from None
    else:
        level: list[Any] = [[value]]
        for _ in range(limits.NESTING + 1):
            members = (each.values() if isinstance(each, dict) else each for each in level)
            if not (level := [each for group in members for each in group if isinstance(each, dict | list)]):
                return value
    raise ValueError(f"is nested more than {limits.NESTING} levels deep")


def json_object(text: str) -> Json | None:
    """The object that the text holds, if it holds one."""
    try:
        value = parse_json(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
