"""The arguments and flags that several commands share, apart from the settings."""

import re
from typing import Annotated

from typer import Argument, BadParameter, Option

from cluster.settings import KEY_VARIABLE
from engine.core.settings import EngineSettings

Model = Annotated[str, Argument(help=EngineSettings.model_fields["model"].description)]
ServerApiKey = Annotated[str | None, Option(envvar=KEY_VARIABLE, help="The server's API key.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def check_http_url(url: str, param_hint: str) -> None:
    if not re.fullmatch(r"https?://[^/\s]+\S*", url):
        problem = f"{url!r} is not a URL; write it like http://127.0.0.1:8000"
        raise BadParameter(problem, param_hint=param_hint)
