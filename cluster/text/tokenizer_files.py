"""Reads a checkpoint's tokenizer files."""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from engine.weights.files import fetch, read_json

_TEXT_FILES = (
    "config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "tekken.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_BINARY_FILES = ("tokenizer.model", "spiece.model", "tiktoken.model")


def load_hf_tokenizer(model: str) -> Any:
    """Loads the tokenizer with transformers, from a temporary copy of its files.

    The copy is plain UTF-8, because transformers cannot read a byte order mark.
    """
    with TemporaryDirectory() as folder:
        for name in _TEXT_FILES:
            if source := fetch(model, name):
                copy = Path(folder, name)
                copy.parent.mkdir(exist_ok=True)
                copy.write_text(source.read_text(encoding="utf-8-sig"), encoding="utf-8")
        for name in _BINARY_FILES:
            if source := fetch(model, name):
                Path(folder, name).symlink_to(source.resolve())

        if Path(folder, "tekken.json").exists():
            return _load_mistral_tokenizer(model, folder)
        return _load_auto_tokenizer(model, folder)


def _load_mistral_tokenizer(model: str, folder: str) -> Any:
    """Derives from tekken.json what the repository lacks: the tokenizer, its chat template, or both."""
    # These imports would add 0.3 s to the start of every other model.
    from mistral_common.integrations.chat_templates.chat_templates import convert_tokenizer_to_chat_template
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    tekken = Path(folder, "tekken.json")
    tokenizer: Any
    has_converted_tokenizer = Path(folder, "tokenizer.json").exists()
    if has_converted_tokenizer:
        tokenizer = _load_auto_tokenizer(model, folder)
    else:
        tokenizer = convert_tekken_tokenizer(str(tekken))
        # transformers leaves out the BOS that Mistral puts before every prompt.
        tokenizer.add_bos_token = True
    if tokenizer.chat_template is None:
        try:
            tokenizer.chat_template = convert_tokenizer_to_chat_template(tekken)
        except ValueError:
            # mistral-common does not know this version. Plain prompts and --chat-template still work.
            if not has_converted_tokenizer:
                raise
    return tokenizer


def _load_auto_tokenizer(model: str, folder: str) -> Any:
    # transformers corrects some repositories' tokenizers by their name, which the copy has lost.
    # A folder that only holds a tokenizer has no config.
    config = None
    with suppress(OSError, ValueError):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = model if Path(model).is_dir() else model.partition("@")[0]

    # A checkpoint's code never runs. Mistral's own tokenizer would have no chat template.
    return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False, mistral_format=False)


def read_eos_ids(model: str) -> list[int]:
    """Returns the EOS ids in generation_config.json, or else those in config.json."""
    for name in ("generation_config.json", "config.json"):
        path = fetch(model, name)
        if path is None:
            continue
        config = read_json(path)
        for section in (config, config.get("text_config")):
            if not isinstance(section, dict):
                continue
            eos_ids = section.get("eos_token_id")
            if isinstance(eos_ids, list):
                return eos_ids
            if eos_ids is not None:
                return [eos_ids]
    return []
