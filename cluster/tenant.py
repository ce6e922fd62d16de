"""Keeps the caches of tenants apart. A tenant is the holder of one API key.

A cache hit shows in a response's timing or usage, so a shared cache would let one tenant
test a guess at what another has sent. Every cache of client input therefore includes
the tenant in its keys.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_tenant: ContextVar[str] = ContextVar("tenant", default="")


@contextmanager
def tenant_context(tenant: str) -> Iterator[None]:
    """Sets the current tenant. `tenant` is empty on a server that has no API keys."""
    token = _tenant.set(tenant)
    try:
        yield
    finally:
        _tenant.reset(token)


def scoped_to_tenant(cache_key: str) -> str:
    """Returns the cache key with the current tenant's id in front.

    All tenant ids have the same length, so two tenants never get the same result.
    """
    return _tenant.get() + cache_key
