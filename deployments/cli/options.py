"""The flags that several commands share."""

import re
from typing import Annotated, Any, TypeVar

from pydantic import ValidationError
from typer import Argument, BadParameter, Option

from cluster.settings import KEY_VARIABLE
from engine.core.settings import EngineSettings

Settings = TypeVar("Settings", bound=EngineSettings)

Model = Annotated[str, Argument(help="A model on the Hugging Face hub, a folder, or a built-in shape.")]
OptionalModel = Annotated[
    str | None, Argument(help="A hub model, a folder or a built-in shape. With --url, the name to ask for.")
]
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
KvTokens = Annotated[int | None, Option(help="Fix the KV pool at this size. Default: it follows the load.")]
KvDType = Annotated[str, Option(help="auto (that of --dtype), or fp8, which halves KV and is lossy.")]
HostKv = Annotated[
    str | None,
    Option(metavar="SIZE", help="Pinned RAM for KV that leaves the pool, or 0. Default: by the free RAM."),
]
HostRam = Annotated[
    str | None,
    Option(metavar="SIZE", help="The most RAM that an engine pins. Weights beyond it stream from disk."),
]
DiskCache = Annotated[
    str | None,
    Option(metavar="FOLDER", help="For weights that stream from disk, or off. Default: ~/.cache/headrace."),
]
ExpertCache = Annotated[
    str | None,
    Option(metavar="SIZE", help="VRAM for a mixture's experts, or off. Default: all that KV leaves."),
]
Quantization = Annotated[
    str | None, Option(help="Lossy: round the weights to int8, fp8 or int4 as they load. Default: exact.")
]
ResidentLayers = Annotated[
    int | None, Option(help="Keep exactly this many layers on the device, and stream the others.")
]
Packing = Annotated[str, Option(help="auto packs weights without loss where that gains speed or KV; or off.")]
Speculation = Annotated[
    str, Option(help="Where drafted tokens come from: auto, off, planes, ngram or draft.")
]
DraftModel = Annotated[
    str | None, Option(help="A small model with the same tokenizer, to draft for one too large for planes.")
]
DraftTokens = Annotated[
    int | None, Option(help="Always draft this many tokens for a pass, up to 31. Default: adapts.")
]
Synthetic = Annotated[bool, Option("--synthetic", help="Use seeded Gaussian weights, to measure speed.")]
ClientKey = Annotated[str | None, Option(envvar=KEY_VARIABLE, help="The server's API key.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def http_url(text: str, hint: str) -> str:
    if not re.fullmatch(r"https?://[^/\s]+\S*", text):
        raise BadParameter(f"{text!r} is not a URL; write it like http://127.0.0.1:8000", param_hint=hint)
    return text


def checked(schema: type[Settings], arguments: dict[str, Any]) -> Settings:
    """Settings from those of a command's arguments that name one. A bad value is reported by its flag."""
    try:
        return schema(
            **{n: value for n, value in arguments.items() if n in schema.model_fields and value is not None}
        )
    except ValidationError as error:
        first = error.errors()[0]
        hint = flag(str(first["loc"][0]))
        raise BadParameter(first["msg"].removeprefix("Value error, "), param_hint=hint) from None
