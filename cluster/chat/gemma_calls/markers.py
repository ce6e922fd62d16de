"""The fixed strings of a Gemma 4 tool call."""

CALL_START = "<|tool_call>"
CALL_END = "<tool_call|>"
NAME_PREFIX = "call:"
STRING_MARK = '<|"|>'
"""It stands on both sides of a string. Nothing between the two is escaped."""
