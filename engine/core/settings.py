"""What a user may choose about an engine. Whatever is left unset, the plan decides."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from engine.core.plan import MAX_DRAFT_TOKENS, DraftSource
from engine.core.quantisation import Quantisation
from engine.core.sizes import DType, KiB, parse_size
from engine.core.spelling import Settings


def _size(value: object) -> object:
    nbytes = parse_size(value) if isinstance(value, str) else value
    if isinstance(nbytes, int | float) and nbytes < KiB:
        raise ValueError(f"{value} is read as bytes; give a unit, as in 15.5GiB")
    return nbytes


def _size_or_none(value: object) -> object:
    return 0 if value in (0, "0", "off") else _size(value)


def _device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", name):
        raise ValueError(f"{name!r} is not a device; use auto, cpu, cuda or cuda:N")
    return name


def _switch(value: object) -> object:
    return "off" if value is False else value  # as YAML reads a bare off


class EngineSettings(Settings):
    model: str = Field(min_length=1)
    device: Annotated[str, AfterValidator(_device)] = "auto"
    dtype: Literal["auto", DType] = "auto"
    vram: Annotated[int | None, BeforeValidator(_size)] = None
    max_model_len: int | None = Field(default=None, ge=2)
    kv_tokens: int | None = Field(default=None, ge=2)
    kv_dtype: Literal["auto", "fp8"] = "auto"
    host_kv: Annotated[int | None, BeforeValidator(_size_or_none)] = None
    host_ram: Annotated[int | None, BeforeValidator(_size)] = None
    disk_cache: Annotated[str | None, BeforeValidator(_switch), Field(min_length=1)] = None
    expert_cache: Annotated[int | None, BeforeValidator(_size_or_none)] = None
    quantization: Quantisation | None = None
    resident_layers: int | None = Field(default=None, ge=0)
    synthetic: bool = False
    packing: Annotated[Literal["auto", "off"], BeforeValidator(_switch)] = "auto"
    speculation: Annotated[Literal["auto", "off", DraftSource], BeforeValidator(_switch)] = "auto"
    draft_model: str | None = Field(default=None, min_length=1, validate_default=True)
    draft_tokens: int | None = Field(default=None, ge=1, le=MAX_DRAFT_TOKENS)

    @property
    def source(self) -> DraftSource | None:
        """Where drafts come from. Under auto, the plan may still prefer planes to n-grams."""
        if self.speculation == "auto":
            return "draft" if self.draft_model else "ngram"
        return None if self.speculation == "off" else self.speculation

    @field_validator("speculation")
    @classmethod
    def _planes_need_packing(cls, speculation: str, info: ValidationInfo) -> str:
        if speculation == "planes" and info.data.get("packing") == "off":
            raise ValueError("planes are the top bits of packed weights, so packing cannot be off")
        if speculation == "planes" and info.data.get("resident_layers") is not None:
            raise ValueError("planes keep part of every layer resident, so resident-layers cannot be set")
        return speculation

    @field_validator("draft_model")
    @classmethod
    def _goes_with_its_source(cls, model: str | None, info: ValidationInfo) -> str | None:
        speculation = info.data.get("speculation", "auto")
        if model is None and speculation == "draft":
            raise ValueError("must be given when speculation is draft")
        if model is not None and speculation not in ("auto", "draft"):
            raise ValueError(f"would go unused, since speculation is {speculation}")
        return model

    @field_validator("draft_tokens")
    @classmethod
    def _only_when_speculating(cls, tokens: int | None, info: ValidationInfo) -> int | None:
        if tokens is not None and info.data.get("speculation") == "off":
            raise ValueError("would go unused, since speculation is off")
        return tokens
