"""The flags that several commands share."""

from typing import Annotated, Any, TypeVar

from pydantic import ValidationError
from typer import Argument, BadParameter, Option

from engine.core.settings import EngineSettings

Settings = TypeVar("Settings", bound=EngineSettings)

Model = Annotated[str, Argument(help="A model on the Hugging Face hub, a folder, or a built-in shape.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
DType = Annotated[str, Option(help="auto (the checkpoint's), bfloat16, float16 or float32.")]
Vram = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="Device memory for the whole process, such as 15.5GiB. Default: all that is free.",
    ),
]
MaxModelLen = Annotated[
    int | None, Option(help="The longest prompt plus reply. Default: what the model and the KV pool allow.")
]
KvTokens = Annotated[int | None, Option(help="The size of the KV pool. Default: chosen by the plan.")]
ResidentLayers = Annotated[
    int | None, Option(help="Keep exactly this many layers on the device, and stream the others.")
]
Synthetic = Annotated[bool, Option("--synthetic", help="Use seeded Gaussian weights, to measure speed.")]


def checked(schema: type[Settings], arguments: dict[str, Any]) -> Settings:
    """Settings from those of a command's arguments that name one. A bad value is reported by its flag."""
    try:
        return schema(**{name: value for name, value in arguments.items() if name in schema.model_fields})
    except ValidationError as error:
        first = error.errors()[0]
        flag = "--" + str(first["loc"][0]).replace("_", "-")
        raise BadParameter(first["msg"].removeprefix("Value error, "), param_hint=flag) from None
