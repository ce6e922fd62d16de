"""All that a checkpoint says about text: its tokenizer, its chat template and its sampling defaults."""

from typing import Any

from llguidance import LLTokenizer

from cluster.chat.template import ChatTemplate
from cluster.text.grammar_tokenizer import build_grammar_tokenizer
from cluster.text.tokenizer import ModelTokenizer
from engine.core.errors import InvalidRequest, ModelError
from engine.core.request import SamplingParams
from engine.weights.files import fetch, read_json

_SAME_NAMES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class TextProcessor:
    def __init__(self, model: str, defaults_from: str | None = None) -> None:
        self.tokenizer = ModelTokenizer(model)
        self.template = ChatTemplate(self.tokenizer.hf_tokenizer, self.tokenizer.escaper)
        self.defaults = _sampling_defaults(defaults_from or model)
        """Fields of SamplingParams."""

    def grammar_tokenizer(self, vocabulary: int) -> LLTokenizer:
        """For an engine whose logits have this many ids."""
        return build_grammar_tokenizer(self.tokenizer, vocabulary, self.template.markers)


def _sampling_defaults(model: str) -> dict[str, Any]:
    path = fetch(model, "generation_config.json")
    config = read_json(path) if path else {}
    given: dict[str, Any] = {name: config.get(name) for name in _SAME_NAMES}
    given["max_tokens"] = config.get("max_new_tokens")
    if config.get("do_sample") is False:
        given["temperature"] = 0.0
    try:
        SamplingParams(**given)
    except InvalidRequest as error:
        raise ModelError(f"{path} has a default that cannot be used. {error}.") from None
    return {name: value for name, value in given.items() if value is not None}
