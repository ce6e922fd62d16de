"""What the doctor has to say about one thing."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Finding:
    subject: str
    verdict: str
    evidence: list[str]
    advice: str | None = None
