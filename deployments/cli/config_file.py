"""`--config FILE`: a command's flags in YAML or JSON. Those on the command line win."""

from pathlib import Path
from typing import Annotated, Any

import yaml
from typer import BadParameter, Context, Option

from engine.core.spelling import not_a_setting


def _take_defaults(context: Context, path: Path | None) -> None:
    if path is None:
        return
    try:
        given = yaml.safe_load(path.read_bytes())  # from bytes, it heeds a byte order mark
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
        # As the command line would have them. YAML reads a bare off as false.
        words = [
            "off" if each is False else str(each) for each in (value if isinstance(value, list) else [value])
        ]
        defaults[name] = words if flags[name].multiple else words[0]
    context.default_map = defaults


ConfigFile = Annotated[
    Path | None,
    Option(
        help="A YAML or JSON file of these settings.", metavar="FILE", is_eager=True, callback=_take_defaults
    ),
]
