"""What the API needs of whatever generates its tokens."""

from collections.abc import AsyncGenerator
from typing import Protocol

from engine.core.events import Stats, Update
from engine.core.request import Request


class Backend(Protocol):
    def generate(self, request: Request) -> AsyncGenerator[Update, None]:
        """Ends with an update that is the last. Closing it before that aborts the request."""

    async def stats(self) -> Stats:
        """Raises GenerationError unless the engine is alive and making progress."""
