"""A result's `id` records what the result was made from, so the output file alone can resume a job."""

import json
import re
from dataclasses import dataclass
from hashlib import blake2b
from typing import Self

from deployments.model_settings import ServedModelSettings
from engine.weights.cache.entry import canonical_name

ID_PREFIX = "batch_req_"
_ID_PATTERN = re.compile(ID_PREFIX + r"([0-9a-f]{12})_([0-9a-f]{12})_([0-9a-f]{24})")
_MODEL_DIGEST_CHARACTERS = 12
_DIGEST_BYTES = 12
_NO_WEIGHTS = "0" * _MODEL_DIGEST_CHARACTERS

# A job may resume with other values of these. Any other setting is taken to change the responses.
_RESUMABLE_SETTINGS = {
    "cpu_experts",
    "cpu_threads",
    "device",
    "disk_cache",
    "draft_model",
    "draft_tokens",
    "expert_cache",
    "host_kv",
    "host_ram",
    "kv_tokens",
    "log_level",
    "max_model_len",
    "packing",
    "resident_layers",
    "served_model_name",
    "speculation",
    "vram",
}


@dataclass(frozen=True, slots=True)
class ResultId:
    model: str
    """A digest of the model's name, and of the settings that change its responses."""
    weights: str
    """A digest of the checkpoint, which is known only once it has loaded."""
    line: str
    """A digest of the input line."""

    @classmethod
    def parse(cls, text: object) -> Self | None:
        match = _ID_PATTERN.fullmatch(text) if isinstance(text, str) else None
        return cls(*match.groups()) if match else None

    def __str__(self) -> str:
        return f"{ID_PREFIX}{self.model}_{self.weights}_{self.line}"


class ResultIds:
    """Makes the ids of one run's results."""

    def __init__(self, settings: ServedModelSettings) -> None:
        values = settings.model_dump(exclude_defaults=True)
        for name in ("model", "tokenizer"):
            if name in values:
                values[name] = canonical_name(values[name])
        fixed_values = {name: value for name, value in values.items() if name not in _RESUMABLE_SETTINGS}

        self.model = digest(fixed_values)[:_MODEL_DIGEST_CHARACTERS]
        self.weights = _NO_WEIGHTS
        self._all_settings = digest(values)

    def set_weights(self, model_digest: str) -> None:
        self.weights = model_digest[:_MODEL_DIGEST_CHARACTERS]

    def for_success(self, line_digest: str) -> ResultId:
        return ResultId(self.model, self.weights, line_digest)

    def for_failure(self, line_digest: str, line_number: int) -> ResultId:
        """An error names its line's number, and any setting may cure it, so its id covers those too."""
        return ResultId(self.model, _NO_WEIGHTS, digest([line_digest, line_number, self._all_settings]))


def digest(value: object) -> str:
    return blake2b(json.dumps(value, default=str).encode(), digest_size=_DIGEST_BYTES).hexdigest()
