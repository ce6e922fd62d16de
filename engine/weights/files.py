"""A model's files, from a folder or the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

from engine.core.errors import ModelError


def fetch(model: str, patterns: list[str]) -> Path:
    """The folder that holds the model's files, after downloading those that match, if it is on the hub."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder.absolute()
    try:
        return Path(snapshot_download(model, allow_patterns=patterns))
    except HFValidationError:
        raise ModelError(f"{model!r} is neither a folder nor the name of a model on the hub.") from None
    except Exception as error:  # the hub's client raises its HTTP library's errors beside its own
        raise ModelError(
            f"{model!r} is not a folder, and fetching it from the hub failed: {error}"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return fields
