"""Divides the engine's one allocation of VRAM, and builds what runs at each level of the plan.

    | draft | activations | KV ->        ring |  <- evicted first    resident weights |

KV starts at the same byte at every level, so a block keeps its number as the pool grows over the
weights. Each level has its ring right after its KV. If a mixture's expert cache gives way to KV, it
is the first of the weights to be evicted.
"""

from contextlib import ExitStack
from dataclasses import dataclass

from torch import Tensor

from engine.core.plan import Level, Plan
from engine.device.base import Device
from engine.forward.model_forward import ModelForward, take_buffers
from engine.speculation.proposer import ProposerResources, Target
from engine.speculation.registry import create_proposers
from engine.speculation.speculator import Speculator
from engine.weights.arena import DeviceArena
from engine.weights.layout import lay_out_weights
from engine.weights.loader import Loader
from engine.weights.residency import LoadedWeights


@dataclass(slots=True)
class LoadedLevel:
    plan: Level
    model: ModelForward
    speculator: Speculator | None

    @property
    def draft_forward(self) -> ModelForward | None:
        return self.speculator.proposer.model if self.speculator else None

    def enter(self) -> None:
        """Starts to stream this level's weights, from the first tile."""
        weights = self.model.weights
        if weights.experts and self.plan.experts:
            weights.experts.resize(self.plan.experts.num_slots)
        weights.ring.rewind()

    def leave(self) -> None:
        """Waits until nothing of this level runs on the device, and frees its CUDA graphs."""
        if self.speculator:
            self.speculator.reset()
        self.model.device.synchronize()
        self.model.weights.ring.stop()
        self.model.forget_graphs()
        if self.draft_forward:
            self.draft_forward.forget_graphs()


@dataclass(frozen=True, slots=True)
class LoadedModel:
    levels: list[LoadedLevel]
    weights: LoadedWeights
    kv_blocks: Tensor
    """A row of bytes for each KV block of the top level. Lower levels use the first rows."""
    cleanup: ExitStack

    def close(self) -> None:
        self.cleanup.close()


def load_levels(plan: Plan, device: Device, loader: Loader, draft_model_loader: Loader | None) -> LoadedModel:
    """Loads the weights as the base level places them. The caller must then enter that level."""
    base_memory = plan.base_level.memory
    arena = DeviceArena(device.allocate(plan.arena_bytes))
    draft_memory = arena.take_bytes(base_memory.draft_bytes)
    buffers = take_buffers(plan.base_level, arena)

    # The levels divide the rest differently among KV, the ring and resident weights.
    shared_memory = arena.take_bytes(arena.free_bytes)
    kv_blocks = shared_memory[: plan.top_level.memory.kv_bytes].view(-1, plan.block_bytes)
    weight_arena = DeviceArena(shared_memory[len(shared_memory) - base_memory.weight_bytes :])
    layout = lay_out_weights(plan.levels, device, weight_arena, buffers["unpacked"])
    assert weight_arena.free_bytes == 0, "the plan and the layout disagree"
    weights = LoadedWeights(layout.store, disk=loader.load(layout))
    cleanup = ExitStack()
    cleanup.callback(weights.close)
    if layout.store.experts:
        layout.store.experts.reset()

    targets = []
    for level in plan.levels:
        store = weights.store_for(level, _ring_slots(level, shared_memory))
        targets.append(Target(level, ModelForward(level, store, buffers, kv_blocks)))

    resources = ProposerResources(
        device=device.side_stream(),
        memory=draft_memory,
        kv_blocks=kv_blocks,
        draft_model_loader=draft_model_loader,
        cleanup=cleanup,
    )
    levels = []
    for target, proposer in zip(targets, create_proposers(targets, resources), strict=True):
        speculator = Speculator(proposer, target.model) if proposer else None
        levels.append(LoadedLevel(target.level, target.model, speculator))
    return LoadedModel(levels, weights, kv_blocks, cleanup)


def _ring_slots(level: Level, shared_memory: Tensor) -> list[Tensor]:
    memory = level.memory
    ring_end = memory.kv_bytes + memory.ring_bytes
    assert ring_end + memory.weight_bytes <= len(shared_memory)
    if not level.num_ring_slots:
        return []
    return list(shared_memory[memory.kv_bytes : ring_end].chunk(level.num_ring_slots))
