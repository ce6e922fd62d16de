"""Builds a command's flags from a settings class, and the settings from their values.

Typer only collects the values. Pydantic parses and checks them, exactly as it does
for a Serve config or the keywords of `LLM`.
"""

from collections.abc import Callable, Container, Iterator
from inspect import Parameter, get_annotations, signature
from typing import Annotated, Any, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from typer import BadParameter, Option

from engine.core.base_settings import Settings, TextFormat, describe_validation_error

Command = Callable[..., None]
SettingsT = TypeVar("SettingsT", bound=Settings)


def flag_name(setting_name: str) -> str:
    return "--" + setting_name.replace("_", "-")


def add_settings_flags(
    settings_class: type[Settings], omit: Container[str] = ()
) -> Callable[[Command], Command]:
    """Returns a decorator that gives a command a flag for each field of `settings_class`.

    The command's last parameter must be `**flags`, which receives their values. A field
    gets no flag if it is in `omit`, or if the command has a parameter of that name.
    """

    def decorate(command: Command) -> Command:
        *own_parameters, _ = signature(command).parameters.values()
        parameters = {parameter.name: parameter for parameter in own_parameters}

        for name, help_panel in _fields_with_panels(settings_class):
            if name not in parameters and name not in omit:
                field = settings_class.model_fields[name]
                parameters[name] = _build_parameter(name, field, help_panel)

        # Typer finds a command's flags in these two attributes.
        new_signature = signature(command).replace(parameters=list(parameters.values()))
        command.__signature__ = new_signature  # type: ignore[attr-defined]
        command.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
        return command

    return decorate


def parse_settings(settings_class: type[SettingsT], **flags: Any) -> SettingsT:
    """Returns the settings that the flags give. A bad value is reported with its flag."""
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return settings_class(**given)
    except ValidationError as error:
        setting_name = str(error.errors()[0]["loc"][0])
        problem = describe_validation_error(error)
        raise BadParameter(problem, param_hint=flag_name(setting_name)) from None


def _fields_with_panels(settings_class: type[Settings]) -> Iterator[tuple[str, str | None]]:
    """Yields each field's name, and the help panel of the class that declares it."""
    for base in settings_class.__mro__:
        if issubclass(base, Settings):
            for name in get_annotations(base):
                if name in base.model_fields:
                    yield name, base.help_panel


def _build_parameter(name: str, field: FieldInfo, help_panel: str | None) -> Parameter:
    """Returns the parameter from which Typer makes the field's flag.

    The parameter defaults to None, so that the field's own default applies.
    """
    text_format = _find_text_format(field)
    option = Option(
        flag_name(name),
        help=_build_help(field, text_format),
        metavar=text_format.metavar if text_format else None,
        rich_help_panel=help_panel,
    )
    value_type = str if text_format else _choose_value_type(field)
    return Parameter(
        name,
        kind=Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[value_type | None, option],
    )


def _build_help(field: FieldInfo, text_format: TextFormat | None) -> str:
    assert field.description, "every setting needs a docstring"
    description = field.description.replace("\n", " ")

    default = field.default
    if default is None or default is False or default == ():
        return description
    if text_format:
        default = text_format.format_value(default)
    return f"{description} Default: {default}."


def _choose_value_type(field: FieldInfo) -> Any:
    if get_origin(field.annotation) is tuple:
        return list[str]  # Typer lets such a flag repeat.

    parts = _flatten(field.annotation)
    for value_type in (bool, int, float):
        if value_type in parts:
            return value_type
    return str


def _find_text_format(field: FieldInfo) -> TextFormat | None:
    for part in [*field.metadata, *_flatten(field.annotation)]:
        if isinstance(part, TextFormat):
            return part
    return None


def _flatten(annotation: Any) -> list[Any]:
    """Returns an annotation and all that is nested in it, such as a union's members."""
    parts = [annotation]
    for argument in get_args(annotation):
        parts.extend(_flatten(argument))
    return parts
