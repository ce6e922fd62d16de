"""The limits on requests. Each lies well above what agents send, and docs/access.md states them."""

from engine.core.sizes import KiB, MiB

BODY_BYTES = 16 * MiB
MEMBERS = 2**19
"""Opening brackets and colons, which bound the objects that parsing makes while it holds the GIL."""
NESTING = 96
"""Levels of JSON. llguidance reads 128, of which a grammar takes a few for itself."""
MESSAGES = 10_000
TOOLS = 512
SCHEMA_BYTES = 256 * KiB
GRAMMAR_BYTES = 4 * MiB
COMPILE_CPU_S, COMPILE_BYTES = 2, 512 * MiB
CHOICES = 128
REPLIES = 2048
"""Prompts times choices."""
ECHOED_ENTRIES = 2**21
"""Prompt tokens times choices, with their alternatives."""
STOP_STRINGS, STOP_CHARACTERS, STOP_IDS = 64, 1024, 1024
BIASES = 4096
LABEL_CHARACTERS = 1024
"""Of a salt, a user's name or an id."""
COUNTED_TOKENS = 2**18
"""What may be tokenized just to be counted, if twice the context is less."""

# The limits on connections, and on all requests together.
HEADER_BYTES = 64 * KiB
"""With the request line."""
HEADER_FIELDS = 256
HEADER_TIMEOUT_S = 10
BODY_TIMEOUT_S = 60
SEND_TIMEOUT_S = 60
"""How long a client may read nothing of a response that waits for it."""
TOTAL_BODY_BYTES = 128 * MiB
"""Of the bodies that one process is receiving or parsing."""
CONNECTIONS = 4096
"""At each HTTP proxy."""
