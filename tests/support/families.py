"""The families' real chat templates, from the trl and mistral-common packages, over fitting tokenizers.

Mistral's tokenizers are its own. The others are SmolLM2's with the family's added tokens.
"""

import shutil
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory

from mistral_common.integrations.chat_templates.chat_templates import generate_chat_template
from mistral_common.tokens.tokenizers.base import TokenizerVersion
from transformers import AutoTokenizer, LlamaTokenizer
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

from cluster.generation.text_processor import TextProcessor
from tests.support.models import SMOL, save_tiny_model

QWEN = ["qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_coder", "qwen3_5_think"]
LLAMA = ["llama3_1", "llama3_2"]
MISTRAL = ["mistral-v3", "mistral-v7", "mistral-v11", "mistral-v13", "mistral_medium_3_5"]
WITH_TOOLS = QWEN + LLAMA + MISTRAL
WITHOUT_TOOLS = ["smollm2", "llama3", "mistral", "mistral_v3", "gemma3", "phi3", "phi4", "phi4_mini"]
THINKING = ["qwen3", "qwen3_thinking_2507", "qwen3_5_think", "mistral-v13", "mistral_medium_3_5"]

_LLAMA_TOKENS = ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"]
_MISTRAL_TOKENS = ["[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]


def _packaged(package, path):
    return Path(distribution(package).locate_file(path))


def template_of(family):
    if not family.startswith("mistral-"):
        return _packaged("trl", f"trl/chat_templates/{family}.jinja").read_text()
    version = TokenizerVersion(family.removeprefix("mistral-"))
    unused = dict.fromkeys(
        [
            "default_system_prompt",
            "model_settings_fields",
            "reasoning_effort_values",
            "reasoning_effort_default",
        ]
    )
    return generate_chat_template(
        spm=family == "mistral-v3",
        tokenizer_version=version,
        image_support=False,
        audio_support=False,
        thinking_support=family in THINKING,
        plain_thinking_support=False,
        use_special_token_variables=True,
        **unused,
    )


@cache
def _tokenizer(kind):
    if kind == "sentencepiece":
        with TemporaryDirectory() as folder:
            source = _packaged(
                "mistral-common", "mistral_common/data/mistral_instruct_tokenizer_240323.model.v3"
            )
            shutil.copy(source, f"{folder}/tokenizer.model")
            return LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    if kind == "tekken":
        source = _packaged("mistral-common", "mistral_common/data/tekken_240911.json")
        tokenizer = convert_tekken_tokenizer(str(source), chat_template="")
        tokenizer.add_tokens(_MISTRAL_TOKENS, special_tokens=True)
        return tokenizer
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    if kind == "qwen":
        tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    if kind == "llama":
        tokenizer.add_special_tokens({"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"})
        tokenizer.add_tokens(_LLAMA_TOKENS, special_tokens=True)
    return tokenizer


def save_tokenizer(family, folder):
    kind = next((each for each in ("qwen", "llama") if family.startswith(each)), "smollm2")
    if family.startswith("mistral"):
        kind = "sentencepiece" if family in ("mistral", "mistral_v3", "mistral-v3") else "tekken"
    tokenizer = _tokenizer(kind)
    tokenizer.chat_template = template_of(family)
    tokenizer.save_pretrained(folder)
    return tokenizer


@cache
def text_processor_of(family):
    with TemporaryDirectory() as folder:
        save_tokenizer(family, folder)
        return TextProcessor(folder)


@cache
def lexicon_of(family):
    return text_processor_of(family).grammar_tokenizer(len(text_processor_of(family).tokenizer.hf_tokenizer))


def save_family_model(family, folder, **fields):
    tokenizer = save_tokenizer(family, folder)
    return save_tiny_model(
        folder, "llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **fields
    )


WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 12}, "unit": {"enum": ["C", "F"]}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "get_time"}}
