"""The errors for a valid request that could not be served."""

from engine.core.errors import GenerationError, HeadraceError


class Rejected(HeadraceError):
    """The request never started, so the client may retry it."""

    def __init__(self, message: str, retry_after_s: int) -> None:
        super().__init__(message, retry_after_s)
        self.retry_after_s = retry_after_s

    def __str__(self) -> str:
        return str(self.args[0])


class Overloaded(Rejected):
    """The replicas are running, but have no room for the request."""


class Unavailable(Rejected):
    """No replica is running."""


class SchemaViolation(GenerationError):
    """A finished response violates a constraint that its grammar could not enforce."""
