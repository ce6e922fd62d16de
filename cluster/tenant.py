"""A tenant is the holder of one API key.

A cache hit shows in a response's timing or usage, so a shared cache would let one tenant test a guess at what
another has sent. Every cache of what clients send therefore has the tenant in its keys.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_tenant: ContextVar[str] = ContextVar("tenant", default="")


@contextmanager
def preparing_for(tenant: str) -> Iterator[None]:
    """`tenant` is empty on a server with no keys."""
    token = _tenant.set(tenant)
    try:
        yield
    finally:
        _tenant.reset(token)


def tenant_key(key: str) -> str:
    """The cache key of the tenant whose request this thread prepares. Tenants' names have one length."""
    return _tenant.get() + key
