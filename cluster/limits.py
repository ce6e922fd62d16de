"""The limits on requests. Each lies well above what agents send. docs/access.md lists them."""

from engine.core.sizes import KiB, MiB

# These limits apply to one request.
MAX_BODY_BYTES = 16 * MiB
MAX_JSON_MEMBERS = 2**19
"""Counts opening brackets and colons, to bound how long the JSON parser holds the GIL."""
MAX_JSON_DEPTH = 96
"""llguidance reads 128 levels, and a grammar needs a few of them for itself."""
MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_SCHEMA_BYTES = 256 * KiB
MAX_GRAMMAR_BYTES = 4 * MiB
MAX_COMPILE_CPU_S = 2
MAX_COMPILE_BYTES = 512 * MiB
MAX_CHOICES = 128
MAX_RESPONSES = 2048
"""Bounds the number of prompts times `n`."""
MAX_ECHOED_LOGPROBS = 2**21
"""Bounds the echoed prompt tokens of all choices, together with their top logprobs."""
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIASES = 4096
MAX_SHORT_STRING_CHARACTERS = 1024
"""Applies to strings such as a cache salt, a user's name or an id."""
MAX_COUNTED_TOKENS = 2**18
"""The routes that only tokenize accept this many tokens, or twice the context if that is more."""

# These limits apply to connections, and to all requests together.
MAX_HEADER_BYTES = 64 * KiB
"""Includes the request line."""
MAX_HEADER_FIELDS = 256
HEADER_TIMEOUT_S = 10
BODY_TIMEOUT_S = 60
SEND_TIMEOUT_S = 60
"""A connection is closed if its client reads none of a pending response for this long."""
MAX_TOTAL_BODY_BYTES = 128 * MiB
"""Bounds all the bodies that one process is receiving or parsing."""
MAX_CONNECTIONS = 4096
"""Applies to each HTTP proxy."""
