"""Step 3 of planning: the number by which plans are compared."""

from engine.core.plan import Level
from engine.planning.cost import decode_time_s, prefill_time_s
from engine.planning.decode_estimate import estimate_decode

_SCORED_PROMPT_TOKENS = 256
# A lone request counts most. A batch counts too, so that no plan gains a little for one request by
# losing much for many, as packed weights can on a GPU with fast VRAM.
_BATCH_STREAMS = 32
_BATCH_WEIGHT = 1 / 3
# The cost model cannot foresee whether text repeats, so n-gram drafts get a small bonus.
_NGRAM_BONUS = 1.03
# A pass that streams is launched in several pieces, which the cost model leaves out.
_STREAMING_PENALTY = 0.97


def score(level: Level, prefill_only: bool = False) -> float:
    """Returns a weighted geometric mean of a request's tokens per second, alone and in a batch."""
    if prefill_only:
        num_tokens = min(_SCORED_PROMPT_TOKENS, level.max_step_tokens)
        tokens_per_s = num_tokens / prefill_time_s(level, num_tokens)
    else:
        alone = estimate_decode(level, num_streams=1).tokens_per_s
        in_batch = 1 / decode_time_s(level, _BATCH_STREAMS, context_tokens=0)
        tokens_per_s = alone ** (1 - _BATCH_WEIGHT) * in_batch**_BATCH_WEIGHT

    if level.speculation and level.speculation.source == "ngram":
        tokens_per_s *= _NGRAM_BONUS
    if level.streamed_bytes:
        tokens_per_s *= _STREAMING_PENALTY
    return tokens_per_s
