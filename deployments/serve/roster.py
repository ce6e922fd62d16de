"""Which engine replicas exist, handed from Serve's router to the ingress in the same process.

Serve builds the router itself, from a copy of its module, so the two meet here.
"""

from collections.abc import Callable, Container

on_change: Callable[[str, set[str]], object] = lambda pool, names: None  # noqa: E731
"""Takes a deployment's name and its replicas'. Serve's router may call it from a thread of its own."""

linked: Container[str] = ()
"""The replicas that the ingress still talks to. One that drains must stay within reach."""
