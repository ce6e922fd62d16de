"""Parses JSON from clients, and defines the pydantic base classes that validate it."""

from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from cluster import limits
from engine.core.errors import InvalidRequest

Json = dict[str, Any]
ShortString = Annotated[str, Field(max_length=limits.MAX_SHORT_STRING_CHARACTERS)]


class StrictModel(BaseModel):
    """A model that converts no types, and that treats a null field as an absent one."""

    model_config = ConfigDict(strict=True)

    misplaced_fields: ClassVar[dict[str, str]] = {}
    """Maps another API's name for a field to ours. That name is refused unless ours is set too."""

    @classmethod
    def check(cls, data: Json) -> Self:
        """Validates the data. Raises InvalidRequest with the path of the first bad field."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _to_invalid_request(error) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}

    @model_validator(mode="before")
    @classmethod
    def _refuse_misplaced_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, own_name in cls.misplaced_fields.items():
            if data.get(name) and not data.get(own_name):
                raise unsupported(name, f"is not read here; use {own_name}")
        return data


def _to_invalid_request(error: ValidationError) -> InvalidRequest:
    first_error = error.errors(include_url=False, include_input=False)[0]
    path = ""
    for key in first_error["loc"]:
        path += f"[{key}]" if isinstance(key, int) else f".{key:.40}"

    cause = first_error.get("ctx", {}).get("error")
    if isinstance(cause, InvalidRequest):
        # One of our validators raised it, with a field that is relative to the path.
        field = f"{path}.{cause.field}".strip(".")
        return InvalidRequest(field, cause.problem, cause.code)

    field = path.removeprefix(".") or "body"
    return InvalidRequest(field, first_error["msg"].removeprefix("Value error, "))


def _add_types_to_json_schema(schema: Json, model: Any) -> None:
    schema["properties"]["type"]["enum"] = list(model.supported_types)


class TypedModel(StrictModel):
    """A block, an item or a tool with a `type` field. An unknown type is refused by name."""

    model_config = ConfigDict(json_schema_extra=_add_types_to_json_schema)

    supported_types: ClassVar[tuple[str, ...]]
    ignored_types: ClassVar[tuple[str, ...]] = ()
    """Glob patterns for types that hold nothing for the model. Only their `type` is kept."""

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        type_name = data.get("type")
        if not isinstance(type_name, str) or type_name in cls.supported_types:
            return data
        if any(fnmatchcase(type_name, pattern) for pattern in cls.ignored_types):
            return {"type": type_name}
        raise unsupported("type", f"{type_name!r:.40} is not supported")


def unsupported(field: str, problem: str = "is not supported") -> InvalidRequest:
    """Returns the error for an unsupported field.

    Inside a validator, `field` is relative to the value being validated, and may be empty.
    """
    return InvalidRequest(field, problem, code="unsupported_parameter")


def parse_json(text: str, allow_nan: bool = False) -> Any:
    """Raises ValueError if the text is not JSON or is nested too deeply."""
    too_deep = f"is nested more than {limits.MAX_JSON_DEPTH} levels deep"
    try:
        value = from_json(text, allow_inf_nan=allow_nan)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise ValueError(too_deep) from None
        raise ValueError(f"is not valid JSON: {error}") from None
    if _nesting_depth(value) > limits.MAX_JSON_DEPTH:
        raise ValueError(too_deep)
    return value


def _nesting_depth(value: Any) -> int:
    """Returns how many levels of arrays and objects a JSON value has."""
    depth = 0
    containers = [value] if isinstance(value, dict | list) else []
    while containers:
        depth += 1
        children: list[Any] = []
        for container in containers:
            children += container.values() if isinstance(container, dict) else container
        containers = [child for child in children if isinstance(child, dict | list)]
    return depth


def parse_json_object(text: str) -> Json | None:
    """Returns None if the text is not a JSON object."""
    try:
        value = parse_json(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
