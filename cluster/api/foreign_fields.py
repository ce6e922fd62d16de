"""Fields that another API or another server acts on. A route that does not read one refuses it by name.

To ignore one would give a response that only seems to be what the client asked for.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from cluster.validation import Json, unsupported


@dataclass(frozen=True, slots=True)
class _Foreign:
    harmless: tuple[Any, ...] = ()
    """The values that ask for nothing, besides null and whatever is empty."""
    instead: str = ""


_EMPTY: tuple[Any, ...] = (None, "", [], {})
_FORMAT = _Foreign((False,), instead="response_format")
_EFFORT = _Foreign(instead="reasoning_effort")
_SYSTEM = _Foreign(instead="a system message")
_OFF = _Foreign((False,))
_ON = _Foreign((True,))
_ONE = _Foreign((1,))

_FIELDS = {
    # Each of these belongs to one of Headrace's own APIs.
    "continue_final_message": _OFF,
    "echo": _OFF,
    "functions": _Foreign(instead="tools"),
    "input": _Foreign(),
    "instructions": _SYSTEM,
    "logprobs": _OFF,
    "messages": _Foreign(),
    "n": _ONE,
    "output_config": _FORMAT,
    "output_format": _FORMAT,
    "previous_response_id": _Foreign(),
    "prompt": _Foreign(),
    "reasoning": _EFFORT,
    "stop_sequences": _Foreign(instead="stop"),
    "system": _SYSTEM,
    "text": _FORMAT,
    "thinking": _EFFORT,
    "tools": _Foreign(),
    "top_logprobs": _OFF,
    # These belong to vLLM, SGLang, llama.cpp or Ollama.
    "allowed_token_ids": _Foreign(instead="logit_bias"),
    "bad_words": _Foreign(instead="logit_bias"),
    "best_of": _ONE,
    "chat_template": _Foreign(),
    "documents": _Foreign(),
    "dry_multiplier": _OFF,
    "ebnf": _FORMAT,
    "enable_thinking": _EFFORT,
    "format": _FORMAT,
    "grammar": _FORMAT,
    "guided_choice": _FORMAT,
    "guided_grammar": _FORMAT,
    "guided_json": _FORMAT,
    "guided_regex": _FORMAT,
    "include_stop_str_in_output": _OFF,
    "json_schema": _FORMAT,
    "length_penalty": _ONE,
    "lora": _OFF,
    "lora_path": _OFF,
    "lora_request": _OFF,
    "max_new_tokens": _Foreign(instead="max_tokens"),
    "mirostat": _OFF,
    "n_predict": _Foreign((-1,), instead="max_tokens"),
    "prompt_logprobs": _Foreign(instead="echo and logprobs on /v1/completions"),
    "regex": _FORMAT,
    "repeat_penalty": _Foreign((1,), instead="repetition_penalty"),
    "skip_special_tokens": _ON,
    "structured_outputs": _FORMAT,
    "suffix": _Foreign(),
    "truncate_prompt_tokens": _Foreign(),
    "typical_p": _ONE,
    "use_beam_search": _OFF,
    "xtc_probability": _OFF,
}


def refuse_foreign_fields(body: Json, own_fields: Container[str]) -> None:
    for name, foreign in _FIELDS.items():
        value = body.get(name)
        if name in own_fields or value in _EMPTY or value in foreign.harmless:
            continue
        advice = f"; use {foreign.instead}" if foreign.instead else ""
        raise unsupported(name, f"is not supported on this route{advice}")
