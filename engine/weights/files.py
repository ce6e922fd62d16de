"""A model's files, from a folder or the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError

from engine.core.errors import ModelError


def fetch(model: str, name: str) -> Path | None:
    """Returns the path of one of the model's files, after any download, or None if it has no such file."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if folder.exists():
        raise ModelError(f"{model} is a file; name the folder that holds the model.")
    try:
        return Path(hf_hub_download(model, name))
    except EntryNotFoundError:
        return None
    except HFValidationError:
        raise ModelError(f"{model!r} is neither a folder nor the name of a model on the hub.") from None
    # The hub's client raises its HTTP library's errors as well as its own.
    except Exception as error:
        raise ModelError(
            f"{model!r} is not a folder, and the hub did not give its {name}: {error}"
        ) from error


def require(model: str, name: str) -> Path:
    path = fetch(model, name)
    if path is None:
        unreachable = "" if Path(model).expanduser().is_dir() else ", or the hub is out of reach"
        raise ModelError(f"{model} lacks the file {name}{unreachable}.")
    return path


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
