"""Why a valid request was not served."""

from engine.core.errors import GenerationError, HeadraceError


class Rejected(HeadraceError):
    """The request never began, so the client may send it again."""

    def __init__(self, message: str, retry_after_s: int) -> None:
        super().__init__(message, retry_after_s)
        self.retry_after_s = retry_after_s

    def __str__(self) -> str:
        return str(self.args[0])


class Overloaded(Rejected):
    """The replicas work, but are full."""


class Unavailable(Rejected):
    """No replica works."""


class SchemaViolation(GenerationError):
    """A finished response breaks a demand that its grammar could not enforce. Another try may not."""
