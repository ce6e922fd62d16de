"""The arguments of the Serve application."""

from pydantic import Field

from engine.core.settings import EngineSettings


class ServeConfig(EngineSettings):
    served_model_name: str | None = Field(default=None, min_length=1)
    """The name that clients ask for. Default: `model`."""
    tokenizer: str | None = None
    """Where the tokenizer is, if not with the model."""
