"""Describes how a model marks the reasoning at the start of its response."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    start_marker: str
    end_marker: str
    is_open: bool = False
    """True if the prompt has already written the start marker. Otherwise the model may write it."""
    is_allowed: bool = True
    """False if the prompt has closed the reasoning. Without a grammar, a model may reason anyway."""
