"""`--config FILE`: a command's flags in YAML or JSON. Those on the command line win."""

import json
from pathlib import Path
from typing import Annotated

import yaml
from typer import BadParameter, Context, Option

from engine.core.spelling import not_a_setting


def _take_defaults(context: Context, path: Path | None) -> None:
    if path is None:
        return
    flags = {flag.name: flag for flag in context.command.params if flag.name and flag.name != "config"}
    defaults: dict[str, str | list[str]] = {}
    for key, value in _entries(path):
        if (name := str(key.value).replace("-", "_")) not in flags:
            raise BadParameter(f"in {path}, {not_a_setting(key.value, list(flags))}")
        if name in defaults:
            raise BadParameter(f"in {path}, {name} is set twice")
        members = value.value if flags[name].multiple and isinstance(value, yaml.SequenceNode) else [value]
        if not all(isinstance(each, yaml.ScalarNode) and not each.tag.endswith(":null") for each in members):
            raise BadParameter(f"in {path}, {name} takes one value")
        # As they are written, like flags. YAML would read 0123 as 83, and off as false.
        defaults[name] = [each.value for each in members] if flags[name].multiple else value.value
    context.default_map = defaults


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        content = path.read_bytes()
        root = yaml.compose(content.decode(json.detect_encoding(content)).expandtabs())  # JSON may have tabs
    except yaml.MarkedYAMLError as error:  # whose own text quotes the line, which may hold a key
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadParameter(f"cannot read {path}{line}: {error.problem}") from None
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise BadParameter(f"cannot read {path}: {error}") from None
    if not isinstance(root, yaml.MappingNode):
        raise BadParameter(f"{path} must hold settings as key: value")
    return list(root.value)


ConfigFile = Annotated[
    Path | None,
    Option(
        help="A YAML or JSON file of these settings.", metavar="FILE", is_eager=True, callback=_take_defaults
    ),
]
