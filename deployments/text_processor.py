"""Finds a model's text handling."""

from cluster.generation.text_processor import TextProcessor
from engine.models.config import is_shape


def text_processor_for(model: str, tokenizer: str | None) -> TextProcessor:
    """A built-in shape has no sampling defaults of its own."""
    return TextProcessor(tokenizer or model, defaults_from=None if is_shape(model) else model)
