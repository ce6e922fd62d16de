"""The arguments of the Serve application."""

import os
from typing import Self

from pydantic import Field, ValidationError, ValidationInfo, field_validator

from cluster.settings import KEY_VARIABLE, ApiSettings, ClusterSettings, Duration, is_loopback
from engine.core.errors import HeadraceError
from engine.core.settings import EngineSettings

_ANONYMOUS_REMEDY = "ask for an open server with --allow-anonymous (allow_anonymous in a config)"


class ServeConfig(ApiSettings, ClusterSettings, EngineSettings):
    served_model_name: str | None = Field(default=None, min_length=1)
    """The name that clients ask for. Default: `model`."""
    tokenizer: str | None = None
    """Where the tokenizer is, if not with the model."""
    gpu_fraction: float = Field(default=1, ge=0.01, le=1)
    """Each replica's share of a card."""
    replicas: int | None = Field(default=None, ge=1)
    """Default: as many as the GPUs hold; one on the CPU, and one as the floor of autoscaling."""
    prefill_replicas: int = Field(default=0, ge=0)
    """Further replicas, which only compute long prompts and hand them over."""
    max_replicas: int | None = Field(default=None, ge=1)
    """Turns autoscaling on."""
    scale_up_delay: Duration = 15
    scale_down_delay: Duration = 600
    ingress_replicas: int = Field(default=1, ge=1)
    drain_timeout: Duration = 300
    """How long a replica that is to stop may go on with its replies."""

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    def with_key_from_environment(self) -> Self:
        text = os.environ.get(KEY_VARIABLE)
        if self.api_key or text is None:
            return self
        if self.allow_anonymous:
            if text:
                raise HeadraceError(f"{KEY_VARIABLE} is set, but so is --allow-anonymous. Choose one.")
            return self
        if not text:  # most likely a secret that was never filled in
            raise HeadraceError(f"{KEY_VARIABLE} is empty. Set it to a key, or {_ANONYMOUS_REMEDY}.")
        try:
            return self.model_copy(update={"api_key": ApiSettings.model_validate({"api_key": text}).api_key})
        except ValidationError as error:
            raise HeadraceError(
                f"{KEY_VARIABLE}: {error.errors()[0]['msg'].removeprefix('Value error, ')}."
            ) from None

    def refuse_open_server(self, host: str) -> None:
        if self.is_local_only and not is_loopback(host):
            raise HeadraceError(
                f"With no API key, anyone who reaches {host} could use the model. "
                f"Set {KEY_VARIABLE} or --api-key, or {_ANONYMOUS_REMEDY}."
            )

    @field_validator("prefill_replicas")
    @classmethod
    def _need_the_host_tier(cls, count: int, info: ValidationInfo) -> int:
        if count and info.data.get("host_kv") == 0:
            raise ValueError("hand their KV over through host RAM, so host-kv cannot be 0")
        return count

    @field_validator("max_replicas")
    @classmethod
    def _above_the_floor(cls, most: int | None, info: ValidationInfo) -> int | None:
        if most is not None and most < (info.data.get("replicas") or 1):
            raise ValueError(f"must be at least the number of replicas, {info.data['replicas']}")
        return most

    @field_validator("scale_up_delay", "scale_down_delay")
    @classmethod
    def _only_with_autoscaling(cls, delay_s: float, info: ValidationInfo) -> float:
        if info.data.get("max_replicas", 1) is None:
            raise ValueError("applies only to autoscaling, which max-replicas turns on")
        return delay_s
