"""A server's settings for queueing, timeouts and access."""

import re
from ipaddress import IPv6Address, ip_address
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationInfo, field_validator

from engine.core.base_settings import Settings, TextFormat

KEY_VARIABLE = "HEADRACE_API_KEY"
"""The environment variable that can hold the API key."""

_DURATION_PATTERN = re.compile(r"(?P<number>\d+\.?\d*|\.\d+)\s*(?P<unit>[a-z]*)")
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "": 1, "m": 60, "min": 60, "h": 3600}


def _parse_duration(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = _DURATION_PATTERN.fullmatch(value.strip())
    if match is None or match["unit"] not in _SECONDS_PER_UNIT:
        raise ValueError(f"{value!r} is not a duration; write it like 250ms, 30s or 5m")
    return float(match["number"]) * _SECONDS_PER_UNIT[match["unit"]]


def _format_duration(duration_s: float) -> str:
    if duration_s > 60:
        return f"{duration_s / 60:g}m"
    return f"{duration_s:g}s"


Duration = Annotated[
    float,
    Field(gt=0, allow_inf_nan=False),
    BeforeValidator(_parse_duration),
    TextFormat("TIME", _format_duration),
]
"""A time in seconds. Users may write it with a unit, as in `250ms`."""


class ClusterSettings(Settings):
    """The limits on how long requests and forward passes may wait or run."""

    help_panel = "Queueing and timeouts"

    max_itl: Duration | None = None
    """The target inter-token latency, such as 100ms. Prefill chunks shrink to keep it.
    Default: no target."""

    max_queue: int = Field(default=256, ge=0)
    """How many requests may wait at each ingress."""

    queue_timeout: Duration = 60
    """How long a request may wait before it gets a 429."""

    hang_timeout: Duration | None = None
    """A forward pass this long counts as a hang.
    Default: 20 times the slowest predicted pass, and at least 30s."""


def _split_on_commas(value: object) -> object:
    """Turns "a,b" or ["a,b", "c"] into a flat list. Pydantic refuses other types later."""
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list | tuple):
        return value
    if not all(isinstance(text, str) for text in texts):
        return value

    items: list[str] = []
    for text in texts:
        items.extend(item.strip() for item in text.split(","))
    return items


def _check_api_key(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", key.get_secret_value()):
        raise ValueError("a key must be printable ASCII without spaces, and not empty")
    return key


def _check_origin(origin: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
        raise ValueError(f"{origin!r} is not an origin; write it like https://chat.example.com, or as *")
    return origin


def _normalize_host(host: str) -> str:
    """Returns the host in lower case, without the brackets of an IPv6 address."""
    name = host.lower().removeprefix("[").removesuffix("]")
    is_ipv6 = re.fullmatch(r"[0-9a-f]*(:[0-9a-f]*){2,}", name)
    is_name_or_ipv4 = re.fullmatch(r"[a-z0-9_.-]+", name)
    if not is_ipv6 and not is_name_or_ipv4:
        raise ValueError(f"{host!r} is not a host; write it like llm.example.com, with no scheme or port")
    return name


def is_loopback(host: str) -> bool:
    """Returns whether `host` is `localhost` or a loopback address. It asks no DNS server."""
    try:
        address = ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped.is_loopback
    return address.is_loopback


_ApiKey = Annotated[SecretStr, AfterValidator(_check_api_key)]
_Origin = Annotated[str, AfterValidator(_check_origin)]
_Host = Annotated[str, AfterValidator(_normalize_host)]
_CommaSeparated = BeforeValidator(_split_on_commas)


class ApiSettings(Settings):
    """Who may call the HTTP API, and how their streams are kept open."""

    help_panel = "Access"

    api_key: Annotated[tuple[_ApiKey, ...], _CommaSeparated] = ()
    """A key that every route but /health requires. Repeat it for several.
    Or set HEADRACE_API_KEY."""

    allow_anonymous: bool = False
    """Serve other machines without an API key."""

    allowed_host: Annotated[tuple[_Host, ...], _CommaSeparated] = ()
    """A name besides localhost that a request's Host header may hold.
    Repeat it for several."""

    cors_origin: Annotated[tuple[_Origin, ...], _CommaSeparated] = ()
    """Let web pages from this origin call the API, or * for all."""

    heartbeat: Duration = 10
    """How long a streamed response may be silent before it gets a heartbeat."""

    @property
    def is_local_only(self) -> bool:
        """Whether the server may answer only clients on its own machine."""
        return not self.api_key and not self.allow_anonymous

    @field_validator("allow_anonymous")
    @classmethod
    def _check_there_is_no_key(cls, is_allowed: bool, info: ValidationInfo) -> bool:
        if is_allowed and info.data.get("api_key"):
            raise ValueError("cannot go with an API key, which every request would need")
        return is_allowed
