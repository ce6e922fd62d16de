"""A chunk for the passes that run without a scheduler: the warm-up and the survey."""

from engine.core.plan import BLOCK_TOKENS, PassPlan, blocks_for
from engine.core.request import Request
from engine.core.step import Chunk
from engine.core.windows import WindowTables


def lone_chunk(plan: PassPlan, request: Request) -> Chunk:
    """Returns the whole prompt as one chunk, whose KV and recurrent state take the pool's first blocks."""
    length = len(request.prompt)
    num_blocks = blocks_for(length)
    # Each layer reads only the KV that it has just written, so all tables can have the same blocks.
    num_tables = plan.windows.num_tables
    window_blocks = [block for block in range(num_blocks) for _ in range(num_tables)]
    return Chunk(
        request=request,
        start=0,
        tokens=request.prompt,
        block_table=list(range(num_blocks)),
        output=[],
        state_blocks=range(num_blocks, num_blocks + plan.num_state_blocks),
        state_position=(length - 1) // BLOCK_TOKENS * BLOCK_TOKENS,
        window_tables=WindowTables(num_tables, start=0, blocks=window_blocks),
    )
