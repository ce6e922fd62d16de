"""The loaded weights, as each level of the plan sees them.

A plane has one place in VRAM for good. Evicting it takes no copy, since host RAM has had it from the start.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from torch import Tensor

from engine.core.plan import PassPlan
from engine.core.tile import Tile
from engine.weights.arena import planes_in
from engine.weights.disk import DiskReader
from engine.weights.ring import Ring
from engine.weights.store import WeightStore


def tiles_by_matrix(plan: PassPlan) -> dict[str, list[Tile]]:
    return {name: list(tiles) for name, tiles in groupby(plan.tiles, key=lambda tile: tile.matrix)}


@dataclass(frozen=True, slots=True)
class Residency:
    loaded: WeightStore
    """As the lowest level has them, but with every matrix's tiles listed and no ring. It runs no pass."""
    disk: DiskReader | None

    def store(self, level: PassPlan, slots: Sequence[Tensor]) -> WeightStore:
        loaded, matrices = self.loaded, {}
        for name, tiles in tiles_by_matrix(level).items():
            matrix = loaded.matrices[name]
            placed = [(t, own[: t.resident_planes]) for t, (_, own) in zip(tiles, matrix.tiles, strict=True)]
            whole = matrix.planes[: min(tile.resident_planes for tile in tiles)]
            matrices[name] = replace(matrix, planes=whole, tiles=placed * any(t.streamed for t in tiles))
        ring = Ring(
            loaded.device, loaded.host, [tile for tile in level.tiles if tile.streamed], slots, self.disk
        )
        experts = replace(loaded.experts, plan=level.experts) if loaded.experts and level.experts else None
        return replace(loaded, ring=ring, matrices=matrices, experts=experts)

    def close(self) -> None:
        if self.disk is not None:
            self.disk.close()
        self.loaded.host.close()

    def bring_back(self, upper: PassPlan, lower: PassPlan) -> None:
        """Copy in the planes that are resident at the lower level only. Nothing may be using their bytes."""
        loaded = self.loaded
        homes = (planes for matrix in loaded.matrices.values() for _, planes in matrix.tiles)
        pairs: list[tuple[Tensor, Tensor]] = []
        for old, new, planes in zip(upper.tiles, lower.tiles, homes, strict=True):
            if missing := planes[old.resident_planes : new.resident_planes]:
                pinned = loaded.host.bytes_of(old.name, old.streamed_bytes)
                spares = planes_in(old, pinned, loaded.unpacked.dtype, old.resident_planes)
                pairs += zip(spares, missing, strict=False)
        loaded.device.copy_blocks(pairs).synchronize()
