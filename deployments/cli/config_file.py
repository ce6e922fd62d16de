"""`--config FILE`: a command's flags in YAML or JSON. Those on the command line win."""

import json
from pathlib import Path
from typing import Annotated, Any

import yaml
from typer import BadParameter, Context, Option

from engine.core.spelling import not_a_setting


def _parse(content: bytes) -> Any:
    """From bytes, both heed a byte order mark. JSON is not always YAML: it may be indented by tabs."""
    try:
        return json.loads(content)
    except ValueError:
        return yaml.safe_load(content)


def _take_defaults(context: Context, path: Path | None) -> None:
    if path is None:
        return
    try:
        given = _parse(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise BadParameter(f"cannot read {path}: {error}") from None
    if not isinstance(given, dict):
        raise BadParameter(f"{path} must hold settings as key: value")
    flags = {flag.name: flag for flag in context.command.params if flag.name and flag.name != "config"}
    defaults: dict[str, Any] = {}
    for key, value in given.items():
        if (name := str(key).replace("-", "_")) not in flags:
            raise BadParameter(f"in {path}, {not_a_setting(key, list(flags))}")
        if value is None:
            continue
        if isinstance(value, dict) or (isinstance(value, list) and not flags[name].multiple):
            raise BadParameter(f"in {path}, {key} takes one value")
        if flags[name].multiple:  # as text only: YAML would read the key 0123 as 83
            defaults[name] = value if isinstance(value, list) else [value]
            if not all(isinstance(each, str) for each in defaults[name]):
                raise BadParameter(f"in {path}, {key} must be in quotes")
        else:  # as the command line would have it. YAML reads a bare off as false.
            defaults[name] = "off" if value is False else str(value)
    context.default_map = defaults


ConfigFile = Annotated[
    Path | None,
    Option(
        help="A YAML or JSON file of these settings.", metavar="FILE", is_eager=True, callback=_take_defaults
    ),
]
