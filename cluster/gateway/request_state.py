"""One reply on its way, which outlives any replica that works on it."""

import asyncio
from dataclasses import dataclass, replace

from cluster.gateway.courier import Loan
from cluster.routing.ticket import Ticket
from cluster.telemetry.spans import ResponseTrace
from engine.core.errors import HeadraceError
from engine.core.events import RequestOutput
from engine.core.request import Request


@dataclass(frozen=True, slots=True)
class RequestContext:
    client: str
    """Who shares the queue fairly with others."""
    arrived_s: float
    """By `time.monotonic`."""
    follows: bool = False
    """An earlier prompt of the same batch was admitted, so this one may not be turned away."""
    trace: ResponseTrace | None = None


class RequestState:
    def __init__(self, request: Request, caller: RequestContext, ticket: Ticket) -> None:
        self.request, self.caller, self.ticket = request, caller, ticket
        self.output: list[int] = []
        self.admitted = False
        self.losses = 0
        self.errand: asyncio.Task[None] | None = None
        """Fetches its prefix, and then makes its offer."""
        self.loan: Loan | None = None
        """On its prompt's blocks, from its offer to a prefill replica until its offer to the next."""
        self.replica = ""
        """The last that admitted it."""
        self.model_digest = ""
        """That replica's."""
        self.last_token_s: float | None = None
        self._resumes = self._cached_tokens = 0
        self._unread: RequestOutput | None = None
        self._error: HeadraceError | None = None
        self._news = asyncio.Event()

    def deliver(self, update: RequestOutput) -> None:
        """A slow reader gets fewer, larger updates."""
        if not self.output:  # what a later replica finds cached includes the reply itself
            self._cached_tokens = update.cached_tokens
        self.output += [token.id for token in update.tokens]
        update = replace(update, request_id=self.request.id, cached_tokens=self._cached_tokens)
        self._unread = update if self._unread is None else self._unread.followed_by(update)
        self._news.set()

    def replace_output(self, output: list[int]) -> None:
        self.output = output
        self._unread = None

    def fail(self, error: HeadraceError) -> None:
        self._error = error
        self._news.set()

    async def next(self) -> RequestOutput:
        while self._unread is None:
            if self._error is not None:
                raise self._error
            self._news.clear()
            await self._news.wait()
        update, self._unread = self._unread, None
        return update

    def resumed_request(self) -> Request:
        """Under a new id, since a replica that only seemed lost may still know the old one."""
        self._resumes += 1
        return replace(self.request, id=f"{self.request.id}.{self._resumes}", output=tuple(self.output))
