"""Reads request bodies, within a size limit, a timeout and a memory budget that all of them share."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from cluster import limits
from engine.core.errors import InvalidRequest
from engine.core.sizes import format_size


def body_too_large() -> HTTPException:
    return HTTPException(413, f"body: is larger than {format_size(limits.MAX_BODY_BYTES)}")


def body_too_slow() -> HTTPException:
    return HTTPException(408, f"body: did not arrive within {limits.BODY_TIMEOUT_S} s")


def too_many_bodies() -> HTTPException:
    message = f"the bodies of requests that are arriving exceed {format_size(limits.MAX_TOTAL_BODY_BYTES)}"
    return HTTPException(503, message, {"Retry-After": "1"})


class BodyBudget:
    """Counts the bytes of all bodies. Over the limit, it drops the oldest that are still arriving.

    If it refused the newest instead, a few stalled uploads would shut out every other client.
    """

    def __init__(self) -> None:
        self._total_bytes = 0
        self._held_bytes: dict[object, int] = {}
        # Only bodies that are still arriving have a callback. The oldest comes first.
        self._drop_callbacks: dict[object, Callable[[], None]] = {}

    def begin(self, owner: object, drop: Callable[[], None]) -> None:
        self._held_bytes[owner] = 0
        self._drop_callbacks[owner] = drop

    def add(self, owner: object, nbytes: int) -> None:
        if owner not in self._drop_callbacks:
            return
        self._held_bytes[owner] += nbytes
        self._total_bytes += nbytes
        while self._total_bytes > limits.MAX_TOTAL_BODY_BYTES:
            oldest = next(upload for upload in self._drop_callbacks if self._held_bytes[upload])
            drop = self._drop_callbacks[oldest]
            self.release(oldest)
            drop()

    def finish(self, owner: object) -> None:
        """Marks the body as received. It still counts, but it can no longer be dropped."""
        self._drop_callbacks.pop(owner, None)

    def release(self, owner: object) -> None:
        self._drop_callbacks.pop(owner, None)
        self._total_bytes -= self._held_bytes.pop(owner, 0)


@asynccontextmanager
async def read_body(request: Request, budget: BodyBudget) -> AsyncIterator[bytes]:
    """Yields the request's body, which counts against the budget until the block ends."""
    owner = object()
    try:
        yield await _read_within_limits(request, budget, owner)
    finally:
        budget.release(owner)


async def _read_within_limits(request: Request, budget: BodyBudget, owner: object) -> bytes:
    pieces: list[bytes] = []
    nbytes = 0
    deadline = asyncio.timeout(limits.BODY_TIMEOUT_S)
    is_dropped = False

    def drop() -> None:
        nonlocal is_dropped
        is_dropped = True
        if not deadline.expired():
            deadline.reschedule(0)

    try:
        async with deadline:
            budget.begin(owner, drop)
            async for piece in request.stream():
                nbytes += len(piece)
                if nbytes > limits.MAX_BODY_BYTES:
                    raise body_too_large()
                budget.add(owner, len(piece))
                if is_dropped:
                    raise too_many_bodies()
                pieces.append(piece)
        budget.finish(owner)
        return b"".join(pieces)
    except TimeoutError:
        if is_dropped:
            raise too_many_bodies() from None
        raise body_too_slow() from None
    except ClientDisconnect:
        raise InvalidRequest("body", "was cut short") from None
    finally:
        # An error's traceback would keep the pieces alive until the next garbage collection.
        pieces.clear()
