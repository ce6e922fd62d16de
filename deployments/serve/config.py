"""The settings of `headrace serve`, which are also the `args` of a Ray Serve config."""

import os
from typing import Self

from pydantic import Field, ValidationError, ValidationInfo, field_validator

from cluster.settings import KEY_VARIABLE, ApiSettings, ClusterSettings, Duration, is_loopback
from deployments.model_settings import ServedModelSettings
from engine.core.base_settings import Settings, describe_validation_error
from engine.core.errors import HeadraceError

_ALLOW_ANONYMOUS_ADVICE = "ask for an open server with --allow-anonymous (allow_anonymous in a config)"


class ReplicaSettings(Settings):
    """How many replicas run, and when they start and stop."""

    help_panel = "Replicas"

    replicas: int | None = Field(default=None, ge=1)
    """How many engines to run.
    Default: as many as the GPUs hold; one on the CPU or with autoscaling."""

    prefill_replicas: int = Field(default=0, ge=0)
    """Further engines that only prefill long prompts and hand their KV over."""

    gpu_fraction: float = Field(default=1, ge=0.01, le=1)
    """Each replica's share of a GPU."""

    ingress_replicas: int = Field(default=1, ge=1)
    """How many processes tokenize and route requests."""

    max_replicas: int | None = Field(default=None, ge=1)
    """Autoscale between --replicas and this."""

    scale_up_delay: Duration = 15
    """How long the load must stay high before a replica is added."""

    scale_down_delay: Duration = 600
    """How long the load must stay low before a replica is removed."""

    drain_timeout: Duration = 300
    """How long a stopping replica may take to finish its responses."""

    @field_validator("max_replicas")
    @classmethod
    def _check_not_below_replicas(cls, max_replicas: int | None, info: ValidationInfo) -> int | None:
        min_replicas = info.data.get("replicas") or 1
        if max_replicas is not None and max_replicas < min_replicas:
            raise ValueError(f"must be at least the number of replicas, {min_replicas}")
        return max_replicas

    @field_validator("scale_up_delay", "scale_down_delay")
    @classmethod
    def _check_autoscaling_is_on(cls, delay_s: float, info: ValidationInfo) -> float:
        # The key is missing if `max_replicas` was invalid, which has its own error.
        if "max_replicas" in info.data and info.data["max_replicas"] is None:
            raise ValueError("applies only to autoscaling, which max-replicas turns on")
        return delay_s


class ServeConfig(ApiSettings, ReplicaSettings, ClusterSettings, ServedModelSettings):
    """All the settings of a server, apart from where it listens and which Ray it uses."""

    def with_key_from_environment(self) -> Self:
        """Returns this config with the keys in HEADRACE_API_KEY, unless it has its own."""
        variable = os.environ.get(KEY_VARIABLE)
        if self.api_key or variable is None:
            return self

        if self.allow_anonymous:
            if variable:
                raise HeadraceError(f"{KEY_VARIABLE} is set, but so is --allow-anonymous. Choose one.")
            return self

        # An empty variable is most likely a secret that was never filled in.
        if not variable:
            raise HeadraceError(f"{KEY_VARIABLE} is empty. Set it to a key, or {_ALLOW_ANONYMOUS_ADVICE}.")

        try:
            api_keys = ApiSettings.model_validate({"api_key": variable}).api_key
        except ValidationError as error:
            raise HeadraceError(f"{KEY_VARIABLE}: {describe_validation_error(error)}.") from None
        return self.model_copy(update={"api_key": api_keys})

    def refuse_open_server(self, host: str) -> None:
        """Raises if listening on `host` would open the model to others by accident."""
        if self.is_local_only and not is_loopback(host):
            raise HeadraceError(
                f"With no API key, anyone who reaches {host} could use the model. "
                f"Set {KEY_VARIABLE} or --api-key, or {_ALLOW_ANONYMOUS_ADVICE}."
            )

    @field_validator("prefill_replicas")
    @classmethod
    def _check_host_kv_is_on(cls, num_replicas: int, info: ValidationInfo) -> int:
        if num_replicas > 0 and info.data.get("host_kv") == 0:
            raise ValueError("hand their KV over through host RAM, so host-kv cannot be 0")
        return num_replicas
