"""Connects `NamedRouter` to the ingress in the same process, which sets these variables.

Serve builds the router itself, from a pickled copy of its module. The ingress can
therefore neither pass it arguments nor set a variable in that module.
"""

from collections.abc import Callable, Container

on_replicas_changed: Callable[[str, set[str]], object] | None = None
"""The router calls this with a deployment's name and its replicas' names, maybe from another thread."""

connected_replicas: Container[str] = ()
"""The names of the replicas that the ingress still talks to, including those that drain."""
