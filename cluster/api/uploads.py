"""Reads request bodies within a size, a deadline, and a bound on what all of them hold together."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from cluster import limits
from engine.core.errors import InvalidRequest
from engine.core.sizes import format_size


def body_too_large() -> HTTPException:
    return HTTPException(413, f"body: is larger than {format_size(limits.BODY_BYTES)}")


def body_too_slow() -> HTTPException:
    return HTTPException(408, f"body: did not arrive within {limits.BODY_TIMEOUT_S} s")


def too_many_bodies() -> HTTPException:
    message = f"the bodies of requests that are arriving exceed {format_size(limits.TOTAL_BODY_BYTES)}"
    return HTTPException(503, message, {"Retry-After": "1"})


class BodyBudget:
    """Counts the bytes of bodies. When they are too many, it drops the oldest that are still arriving.

    If it refused the newest instead, a few stalled uploads would shut every other client out.
    """

    def __init__(self) -> None:
        self._total_bytes = 0
        self._held_bytes: dict[object, int] = {}
        self._arriving: dict[object, Callable[[], None]] = {}

    def begin(self, owner: object, drop: Callable[[], None]) -> None:
        self._held_bytes[owner] = 0
        self._arriving[owner] = drop

    def add(self, owner: object, nbytes: int) -> None:
        if owner not in self._arriving:
            return
        self._held_bytes[owner] += nbytes
        self._total_bytes += nbytes
        while self._total_bytes > limits.TOTAL_BODY_BYTES:
            oldest = next(each for each in self._arriving if self._held_bytes[each])
            drop = self._arriving[oldest]
            self.release(oldest)
            drop()

    def finish(self, owner: object) -> None:
        """The body still counts, but can no longer be dropped."""
        self._arriving.pop(owner, None)

    def release(self, owner: object) -> None:
        self._arriving.pop(owner, None)
        self._total_bytes -= self._held_bytes.pop(owner, 0)


@asynccontextmanager
async def whole_body(request: Request, budget: BodyBudget) -> AsyncIterator[bytes]:
    """The body counts against the budget until the block ends."""
    owner = object()
    try:
        yield await _read(request, budget, owner)
    finally:
        budget.release(owner)


async def _read(request: Request, budget: BodyBudget, owner: object) -> bytes:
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
                if nbytes > limits.BODY_BYTES:
                    raise body_too_large()
                budget.add(owner, len(piece))
                if is_dropped:
                    raise too_many_bodies()
                pieces.append(piece)
        budget.finish(owner)
        return b"".join(pieces)
    except TimeoutError:
        raise (too_many_bodies() if is_dropped else body_too_slow()) from None
    except ClientDisconnect:
        raise InvalidRequest("body", "was cut short") from None
    finally:
        pieces.clear()  # an error's traceback would keep them until the next garbage collection
