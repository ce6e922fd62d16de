"""The queues in which Serve's HTTP proxy holds bodies until an ingress fetches them.

They are private code of Ray's, and tests/deployments/test_limits.py guards this use of them.
"""

from typing import ClassVar
from unittest.mock import patch

from ray.serve._private.http_util import MessageQueue
from starlette.types import Message

from engine.core.sizes import KiB

# An ingress keeps two copies of the last batch that it fetched, until a garbage collection after the request.
_BATCH_BYTES = 128 * KiB
# What a message takes beside its data. It counts when a body comes a byte at a time.
_MESSAGE_BYTES = 256


def count_queued_bodies() -> None:
    patch("ray.serve._private.proxy.MessageQueue", BodyQueue).start()


class BodyQueue(MessageQueue):
    """Counts its bytes, and hands them over in small batches. The proxy has one for each request."""

    total_bytes: ClassVar[int] = 0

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
            if batch_bytes < _BATCH_BYTES:
                batch.append(message)
                batch_bytes += _size_bytes(message)
            else:
                self.put_nowait(message)
        return batch

    def close(self) -> None:
        """The request has ended or its client has gone, so the rest of its body is dropped."""
        for message in self._take_all():
            if message["type"] != "http.request":
                self.put_nowait(message)
        super().close()

    def _take_all(self) -> list[Message]:
        BodyQueue.total_bytes -= self._held_bytes
        self._held_bytes = 0
        return super().get_messages_nowait()


def _size_bytes(message: Message) -> int:
    return _MESSAGE_BYTES + len(message.get("body", b""))
