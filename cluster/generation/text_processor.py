"""Loads a checkpoint's tokenizer, chat template and sampling defaults."""

from typing import Any

from llguidance import LLTokenizer

from cluster.chat.template import ChatTemplate
from cluster.text.grammar_tokenizer import build_grammar_tokenizer
from cluster.text.tokenizer import ModelTokenizer
from engine.core.errors import InvalidRequest, ModelError
from engine.core.request import SamplingParams
from engine.weights.files import fetch, read_json

# These have the same name in generation_config.json and in SamplingParams.
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class TextProcessor:
    def __init__(self, model: str, defaults_from: str | None = None) -> None:
        """`defaults_from` names another checkpoint to take the sampling defaults from."""
        self.tokenizer = ModelTokenizer(model)
        self.template = ChatTemplate(self.tokenizer.hf_tokenizer, self.tokenizer.escaper)
        self.sampling_defaults = _read_sampling_defaults(defaults_from or model)

    def grammar_tokenizer(self, vocab_size: int) -> LLTokenizer:
        """Builds the llguidance tokenizer for an engine whose logits have this many ids."""
        return build_grammar_tokenizer(self.tokenizer, vocab_size, self.template.markers)


def _read_sampling_defaults(model: str) -> dict[str, Any]:
    """Returns the fields of SamplingParams that generation_config.json sets."""
    path = fetch(model, "generation_config.json")
    if path is None:
        return {}
    config = read_json(path)

    defaults: dict[str, Any] = {key: config.get(key) for key in _SAMPLING_KEYS}
    defaults["max_tokens"] = config.get("max_new_tokens")
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0

    try:
        SamplingParams(**defaults)
    except InvalidRequest as error:
        raise ModelError(f"{path} has a default that cannot be used. {error}.") from None
    return {name: value for name, value in defaults.items() if value is not None}
