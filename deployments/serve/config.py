"""The arguments of the Serve application."""

from pydantic import Field, ValidationInfo, field_validator

from cluster.settings import ClusterSettings, Duration
from engine.core.settings import EngineSettings


class ServeConfig(ClusterSettings, EngineSettings):
    served_model_name: str | None = Field(default=None, min_length=1)
    """The name that clients ask for. Default: `model`."""
    tokenizer: str | None = None
    """Where the tokenizer is, if not with the model."""
    gpu_fraction: float = Field(default=1, ge=0.01, le=1)
    """Each replica's share of a card."""
    replicas: int | None = Field(default=None, ge=1)
    """Default: as many as the GPUs hold; one on the CPU, and one as the floor of autoscaling."""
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
