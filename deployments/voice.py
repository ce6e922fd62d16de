"""Finds a model's text handling."""

from cluster.generation.voice import Voice
from engine.models.config import is_shape


def voice_for(model: str, tokenizer: str | None) -> Voice:
    """A built-in shape has no sampling defaults of its own."""
    return Voice(tokenizer or model, defaults_from=None if is_shape(model) else model)
