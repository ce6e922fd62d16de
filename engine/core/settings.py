"""What a user may choose about an engine. Whatever is left unset, the plan decides."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from engine.core.sizes import DType, KiB, parse_size


def _size(value: object) -> object:
    nbytes = parse_size(value) if isinstance(value, str) else value
    if isinstance(nbytes, int | float) and nbytes < KiB:
        raise ValueError(f"{value} is read as bytes; give a unit, as in 15.5GiB")
    return nbytes


def _device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", name):
        raise ValueError(f"{name!r} is not a device; use auto, cpu, cuda or cuda:N")
    return name


class EngineSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str = Field(min_length=1)
    device: Annotated[str, AfterValidator(_device)] = "auto"
    dtype: Literal["auto", DType] = "auto"
    vram: Annotated[int | None, BeforeValidator(_size)] = None
    max_model_len: int | None = Field(default=None, ge=2)
    kv_tokens: int | None = Field(default=None, ge=2)
    resident_layers: int | None = Field(default=None, ge=0)
    synthetic: bool = False
