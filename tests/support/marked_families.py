"""Adds gpt-oss and Gemma 4 to families.py: real templates, over SmolLM2's tokenizer with their markers."""

from functools import cache
from tempfile import TemporaryDirectory

from transformers import AutoTokenizer

from cluster.generation.text_processor import TextProcessor
from tests.engine.test_architectures import FAMILIES
from tests.support import families
from tests.support.models import SMOL, save_tiny_model

# The current templates of the small and of the large models, and the one that many quantised copies have.
GEMMA4 = ["gemma4_v5", "gemma4_v10", "gemma4_v9"]
MARKED = ["gptoss", *GEMMA4]

_HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"]
_GEMMA_PAIRS = ["turn", "channel", "tool", "tool_call", "tool_response"]
_GEMMA_TOKENS = [
    '<|"|>',
    "<|think|>",
    *(f"<|{name}>" for name in _GEMMA_PAIRS),
    *(f"<{name}|>" for name in _GEMMA_PAIRS),
]


def marker_tokens(family):
    if family not in MARKED:
        return []
    return _HARMONY_TOKENS if family == "gptoss" else _GEMMA_TOKENS


def save_tokenizer(family, folder):
    """Only one EOS is named, so the server must know the other tokens that end a turn."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    if family == "gptoss":
        tokenizer.add_special_tokens({"bos_token": "<|startoftext|>", "eos_token": "<|return|>"})
    else:
        tokenizer.add_special_tokens({"bos_token": "<bos>", "eos_token": "<eos>"})
    tokenizer.add_tokens(marker_tokens(family), special_tokens=True)
    tokenizer.chat_template = families.template_of(family)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_family_model(family, folder):
    tokenizer = save_tokenizer(family, folder)
    architecture, fields = FAMILIES["gpt_oss" if family == "gptoss" else "gemma4_moe"]
    return save_tiny_model(
        folder, architecture, **fields, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id
    )


@cache
def text_processor_of(family):
    if family not in MARKED:
        return families.text_processor_of(family)
    with TemporaryDirectory() as folder:
        save_tokenizer(family, folder)
        return TextProcessor(folder)


@cache
def lexicon_of(family):
    if family not in MARKED:
        return families.lexicon_of(family)
    text_processor = text_processor_of(family)
    return text_processor.grammar_tokenizer(len(text_processor.tokenizer.hf_tokenizer))
