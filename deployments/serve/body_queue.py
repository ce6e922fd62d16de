"""Replaces the queues in which Serve's HTTP proxy holds request bodies until an ingress fetches them.

Those queues are private to Ray, so tests/deployments/test_limits.py guards this module.
"""

from typing import ClassVar
from unittest.mock import patch

from ray.serve._private.http_util import MessageQueue
from starlette.types import Message

from engine.core.sizes import KiB

# Batches are small because an ingress keeps two copies of the last one that it fetched,
# until a garbage collection after the request.
_MAX_BATCH_BYTES = 128 * KiB
# The memory that a message takes beyond its data, which matters if a body comes a byte at a time.
_MESSAGE_OVERHEAD_BYTES = 256


def install_body_queue() -> None:
    patch("ray.serve._private.proxy.MessageQueue", BodyQueue).start()


class BodyQueue(MessageQueue):
    """One request's queue. It counts the bytes that it holds, and hands them over in small batches."""

    total_bytes: ClassVar[int] = 0
    """The bytes in all queues of this process."""

    def __init__(self) -> None:
        super().__init__()
        self._held_bytes = 0

    def put_nowait(self, message: Message) -> None:
        super().put_nowait(message)
        nbytes = _size_bytes(message)
        self._held_bytes += nbytes
        BodyQueue.total_bytes += nbytes

    def get_messages_nowait(self) -> list[Message]:
        batch = []
        batch_bytes = 0
        for message in self._take_all():
            if batch_bytes < _MAX_BATCH_BYTES:
                batch.append(message)
                batch_bytes += _size_bytes(message)
            else:
                self.put_nowait(message)
        return batch

    def close(self) -> None:
        """Drops the rest of the body. Serve calls this when the request ends or its client leaves."""
        for message in self._take_all():
            if message["type"] != "http.request":
                self.put_nowait(message)
        super().close()

    def _take_all(self) -> list[Message]:
        BodyQueue.total_bytes -= self._held_bytes
        self._held_bytes = 0
        return super().get_messages_nowait()


def _size_bytes(message: Message) -> int:
    return _MESSAGE_OVERHEAD_BYTES + len(message.get("body", b""))
