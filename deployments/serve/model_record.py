"""Keeps every replica of an application to the model that its first replica loaded.

The record is in Ray's own store, so it outlives any replica or ingress.
"""

from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

from engine.core.errors import ModelError

_NAMESPACE = "headrace"


def check_same_model(application_id: str, model: str, digest: str) -> None:
    """Records the digest if it is the application's first. Raises ModelError if it differs from the first."""
    _internal_kv_put(application_id, digest, overwrite=False, namespace=_NAMESPACE)
    first_digest = _internal_kv_get(application_id, namespace=_NAMESPACE).decode()
    if digest != first_digest:
        raise ModelError(
            f"This replica does not serve, because the weights or config of {model} differ from those that "
            f"the server started with (digest {digest}, not {first_digest}). Restore the files, or restart "
            "the server to use the new ones."
        )
