"""The size of a mixture's cache of experts, and how often it is expected to hit."""

from dataclasses import dataclass

from engine.core.buffers import Buffer
from engine.core.sizes import DEVICE_ALIGNMENT_BYTES, round_up
from engine.core.tile import Tile


@dataclass(frozen=True, slots=True)
class ExpertCache:
    """An expert is one record of bytes, the same in host RAM as in a slot of VRAM."""

    tiles: tuple[Tile, Tile]
    """Of any one expert: its `gate_up` and its `down`."""
    layers: tuple[int, ...]
    per_layer: int
    active: int
    slots: int
    scan_tokens: int
    """A pass of this many tokens needs nearly every expert, so it fetches all, a layer ahead."""
    resident: bool = False
    """Whether every expert has a slot for good, and no copy in host RAM."""
    keeps: bool = True
    """Whether an expert outlasts its pass."""

    @property
    def count(self) -> int:
        return len(self.layers) * self.per_layer

    @property
    def record_bytes(self) -> int:
        return sum(round_up(tile.nbytes, DEVICE_ALIGNMENT_BYTES) for tile in self.tiles)

    @property
    def host_bytes(self) -> int:
        return 0 if self.resident else self.count * self.record_bytes

    @property
    def hit_rate(self) -> float:
        """Expected if every expert is as likely as any other. Real models favour some, and hit more."""
        return self.keeps * self.slots / self.count

    def wanted(self, tokens: int) -> float:
        """How many experts a pass looks up over all layers, by the same assumption."""
        unused = (1 - self.active / self.per_layer) ** tokens
        return self.count * (1 if tokens >= self.scan_tokens else 1 - unused)

    def missed(self, tokens: int) -> float:
        """Of those. A pass that fetches a layer ahead gives up kept experts to hold two layers' misses."""
        lookups = self.wanted(tokens) + 2 * self.per_layer * (tokens >= self.scan_tokens)
        return min(lookups * (1 - self.hit_rate), self.count)


def slot_table_buffers(cache: ExpertCache) -> list[Buffer]:
    """The fields of `engine.device.experts.ExpertSlotTable`, with room for a slot for every expert."""
    return [
        Buffer((len(cache.layers), cache.per_layer), "int32"),
        Buffer((cache.count,), "int32"),
        Buffer((cache.count,), "int64"),
        Buffer((3,), "int64"),
        Buffer((1 + cache.per_layer,), "int32"),
    ]
