"""The base of all settings, which names the nearest right key for a misspelt one."""

from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator


class Settings(BaseModel):
    # The input may hold a secret.
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _knows_every_key(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(not_a_setting(key, list(cls.model_fields)))
        return data


def not_a_setting(key: object, known: list[str]) -> str:
    nearest = get_close_matches(str(key).lower().replace("-", "_"), known, n=1, cutoff=0)[0]
    return f"{key!r:.60} is not a setting; the nearest is {nearest}"
