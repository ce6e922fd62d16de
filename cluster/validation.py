"""The base of everything that a client sends."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from engine.core.errors import InvalidRequest


class Checked(BaseModel):
    """Types are strict, null means absent, and a fault is reported by its field's path."""

    model_config = ConfigDict(strict=True)

    @classmethod
    def check(cls, data: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            path = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.40}" for key in first["loc"])
            raise InvalidRequest(path[1:], first["msg"].removeprefix("Value error, ")) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data
