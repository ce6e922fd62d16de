"""What an operator may choose about queueing, latency and access."""

import re
from ipaddress import IPv6Address, ip_address
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationInfo, field_validator

from engine.core.spelling import Settings

KEY_VARIABLE = "HEADRACE_API_KEY"

_UNIT_S = {"ms": 0.001, "s": 1, "": 1, "m": 60, "min": 60, "h": 3600}


def _seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)", value.strip())
    if match is None or match[2] not in _UNIT_S:
        raise ValueError(f"{value!r} is not a duration; write it like 250ms, 30s or 5m")
    return float(match[1]) * _UNIT_S[match[2]]


Duration = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_seconds)]
"""In seconds. Text may carry a unit."""


class ClusterSettings(Settings):
    max_itl: Duration | None = None
    """The target gap between a stream's tokens. Default: what the plan's chunk size gives."""
    max_queue: int = Field(default=256, ge=0)
    """Requests that may wait at each ingress."""
    queue_timeout: Duration = 60
    hang_timeout: Duration | None = None
    """How long one pass may take. Default: 20 times the slowest predicted, and at least 30 s."""


def _several(value: object) -> object:
    """Text may hold several, between commas."""
    texts = [value] if isinstance(value, str) else value
    if not (isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)):
        return value
    return [each.strip() for text in texts for each in text.split(",")]


def _key(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", key.get_secret_value()):
        raise ValueError("a key must be printable ASCII without spaces, and not empty")
    return key


def _origin(origin: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
        raise ValueError(f"{origin!r} is not an origin; write it like https://chat.example.com, or as *")
    return origin


def _host(host: str) -> str:
    name = host.lower().removeprefix("[").removesuffix("]")
    is_ipv6 = re.fullmatch(r"[0-9a-f]*(:[0-9a-f]*){2,}", name)
    if not is_ipv6 and not re.fullmatch(r"[a-z0-9_.-]+", name):
        raise ValueError(f"{host!r} is not a host; write it like llm.example.com, with no scheme or port")
    return name


def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped.is_loopback
    return address.is_loopback


Key = Annotated[SecretStr, AfterValidator(_key)]
Origin = Annotated[str, AfterValidator(_origin)]
Host = Annotated[str, AfterValidator(_host)]


class ApiSettings(Settings):
    api_key: Annotated[tuple[Key, ...], BeforeValidator(_several)] = ()
    allow_anonymous: bool = False
    """Serve other machines with no key."""
    allowed_host: Annotated[tuple[Host, ...], BeforeValidator(_several)] = ()
    """Names besides loopback's that a request's `Host` may hold."""
    cors_origin: Annotated[tuple[Origin, ...], BeforeValidator(_several)] = ()
    heartbeat: Duration = 10
    """The longest silence in a stream."""

    @property
    def is_local_only(self) -> bool:
        return not self.api_key and not self.allow_anonymous

    @field_validator("allow_anonymous")
    @classmethod
    def _only_without_a_key(cls, is_allowed: bool, info: ValidationInfo) -> bool:
        if is_allowed and info.data.get("api_key"):
            raise ValueError("cannot go with an API key, which every request would need")
        return is_allowed
