"""Loads the tokenizer, chat template and sampling defaults that go with a model."""

from cluster.generation.text_processor import TextProcessor
from engine.models.config import is_shape


def text_processor_for(model: str, tokenizer: str | None) -> TextProcessor:
    """`tokenizer` is the value of `--tokenizer`: another model or folder to take it from."""
    # A built-in shape has no generation_config.json to take sampling defaults from.
    defaults_from = None if is_shape(model) else model
    return TextProcessor(tokenizer or model, defaults_from=defaults_from)
