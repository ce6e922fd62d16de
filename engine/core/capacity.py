"""The part of a plan that schedulers and routers need: its limits, and predicted costs."""

from bisect import bisect_left
from dataclasses import dataclass, field

from engine.core.plan import blocks_for
from engine.core.windows import WindowLayout

GROWTH_TOKENS = 64
"""Admission leaves each sequence room for this many more tokens. Preemption covers the rest."""
NEGLIGIBLE_SLOWDOWN = 1.1
"""Tokens may always join a pass if they make it no more than this many times as long."""


def num_blocks_to_reserve(length: int, max_length: int) -> int:
    """Returns the blocks that admission counts for a sequence: its tokens and some growth."""
    # The last token of a response is never fed back to the model, so it needs no KV.
    grown_length = min(length + GROWTH_TOKENS, max_length - 1)
    return blocks_for(max(grown_length, length))


def num_window_blocks_to_reserve(
    windows: WindowLayout, *, num_main_blocks: int, chunk_tokens: int, num_top_blocks: int
) -> int:
    """Returns the further blocks for a sequence's window tables: a window, a chunk and some growth.

    A sequence that nearly fills the top level gets what is left of it, and so has shorter chunks.
    """
    num_blocks = windows.num_blocks_held(num_main_blocks, blocks_for(chunk_tokens + GROWTH_TOKENS))
    return min(num_blocks, max(num_top_blocks - num_main_blocks, 0))


@dataclass(frozen=True, slots=True)
class PassCosts:
    """The predicted time of a forward pass at several token counts. More tokens never take less."""

    sizes: tuple[int, ...]
    times_s: tuple[float, ...]

    def time_s(self, num_tokens: int) -> float:
        """Returns the time of a pass, by linear interpolation between the sizes."""
        sizes = self.sizes
        times_s = self.times_s
        index = min(bisect_left(sizes, num_tokens), len(sizes) - 1)
        if index == 0:
            return times_s[0]
        slope = (times_s[index] - times_s[index - 1]) / (sizes[index] - sizes[index - 1])
        return times_s[index] - slope * (sizes[index] - num_tokens)

    def max_tokens_within(self, max_step_s: float, num_decodes: int) -> int:
        """Returns the size of the largest pass that meets the target.

        If the decodes alone miss the target, it is the largest pass that is hardly slower than they.
        """
        allowed_s = max(max_step_s, NEGLIGIBLE_SLOWDOWN * self.time_s(num_decodes))
        sizes = range(1, self.sizes[-1] + 1)
        return bisect_left(sizes, True, key=lambda size: self.time_s(size) > allowed_s)


@dataclass(frozen=True, slots=True)
class LevelCapacity:
    num_blocks: int
    lookahead_tokens: int
    """How long a chain of draft tokens each sequence may store after its last token."""
    pass_costs: PassCosts
    tokens_per_s: float
    """The predicted decode speed of one stream."""
    num_tree_slots: int = 0
    """If drafts are trees instead, how many draft tokens all sequences may store together."""


@dataclass(frozen=True, slots=True)
class Capacity:
    levels: tuple[LevelCapacity, ...]
    burst_level_index: int
    """The highest level that many short requests may cause. Only a long request goes higher."""
    num_host_blocks: int
    block_transfer_s: float
    """The time that one KV block takes to cross the PCIe link."""
    max_model_len: int
    max_step_tokens: int
    max_sequences: int
    num_state_blocks: int = 0
    """How many blocks one sequence's recurrent state takes."""
    windows: WindowLayout = field(default_factory=WindowLayout)
