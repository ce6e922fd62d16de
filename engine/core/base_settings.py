"""The base class of all settings.

A setting is declared once, as a pydantic field. The field's name is its config key
and, with hyphens, its flag. Its docstring is the flag's help, and its type and
validators check its value. `deployments.cli.settings_flags` builds the flags.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator


@dataclass(frozen=True, slots=True)
class TextFormat:
    """Annotates a type whose values users write as text, such as `15GiB` or `30s`."""

    metavar: str
    """The placeholder that `--help` shows for the value."""
    format_value: Callable[[Any], str] = str
    """Writes a default value as a user would."""


class Settings(BaseModel):
    """Immutable settings. An unknown key is refused, with the nearest valid one."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        hide_input_in_errors=True,  # The input may hold an API key.
    )

    help_panel: ClassVar[str | None] = None
    """The section of `--help` that lists the fields which this class declares."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for key in data:
                if key not in cls.model_fields:
                    raise ValueError(describe_unknown_setting(key, cls.model_fields))
        return data


def describe_unknown_setting(key: object, known_keys: Iterable[str]) -> str:
    """Returns an error message that suggests the known key nearest to `key`."""
    normalized_key = str(key).lower().replace("-", "_")
    (nearest,) = get_close_matches(normalized_key, known_keys, n=1, cutoff=0)
    return f"{key!r:.60} is not a setting; the nearest is {nearest}"


def describe_validation_error(error: ValidationError) -> str:
    """Returns the first problem that pydantic found, in one line."""
    return error.errors()[0]["msg"].removeprefix("Value error, ")
