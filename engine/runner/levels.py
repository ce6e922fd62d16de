"""Carves the device's arena, and makes what runs at each level of the plan.

    | draft | buffers | KV ->        ring |  <- evicted first    resident weights |

KV starts at the same byte on every level, so a block's number never changes as the pool grows over the
weights. Each level has its ring right after its KV. If the experts' cache gives way to KV, it comes first.
"""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from engine.core.buffers import SHARING_BUFFERS
from engine.core.plan import BLOCK_TOKENS, Level, PassPlan, Plan
from engine.core.sizes import ITEM_BYTES
from engine.device.base import Device
from engine.runner.drafter import Drafter
from engine.runner.forward import Forward
from engine.runner.speculator import Speculator
from engine.weights.arena import DeviceArena, view_as
from engine.weights.loader import load_weights
from engine.weights.residency import Residency
from engine.weights.source import Progress, WeightSource


@dataclass(slots=True)
class LoadedLevel:
    plan: Level
    exact: Forward
    drafter: Drafter | None
    speculator: Speculator | None

    def enter(self) -> None:
        self.exact.weights.ring.rewind()
        if experts := self.exact.weights.experts:
            experts.open()

    def leave(self) -> None:
        """Afterwards nothing of it runs on the device, and its graphs hold no memory."""
        if self.speculator is not None:
            self.speculator.forget()
        self.exact.device.download()
        self.exact.weights.ring.stop()
        for model in (self.exact, self.drafter.model) if self.drafter else (self.exact,):
            model.forget_graphs()


@dataclass(frozen=True, slots=True)
class Loaded:
    levels: list[LoadedLevel]
    weights: list[Residency]
    """The model's, then a draft model's."""
    blocks: Tensor
    """The bytes of each KV block that any level has."""


def load_levels(
    plan: Plan, device: Device, source: WeightSource, draft_source: WeightSource | None, progress: Progress
) -> Loaded:
    """The weights are resident as the lowest level has them. No level has been entered."""
    base = plan.base_level
    arena, beside = DeviceArena(device.allocate(plan.arena_bytes)), device.side_stream()
    draft_bytes = arena.take_bytes(base.memory.draft_bytes)
    buffers = _take_buffers(base, arena)
    moving = arena.take_bytes(arena.free_bytes)
    resident = DeviceArena(moving[len(moving) - base.memory.weight_bytes :])
    weights = [load_weights(plan.levels, source, device, resident, buffers["unpacked"], progress)]
    assert resident.free_bytes == 0, "the plan and the loader disagree"
    blocks = moving[: plan.top_level.memory.kv_bytes].view(-1, plan.block_bytes)
    kv = _kv_in(blocks, base)

    draft_model = None
    if base.draft and draft_source:
        own = DeviceArena(draft_bytes)
        own_buffers = _take_buffers(base.draft, own)
        weights.append(
            load_weights([base.draft], draft_source, beside, own, own_buffers["unpacked"], progress)
        )
        own_kv = _kv_in(blocks[:, BLOCK_TOKENS * base.kv_bytes_per_token :], base.draft)
        draft_model = Forward(base.draft, weights[1].store(base.draft, []), own_buffers, own_kv, blocks)

    def make(level: Level) -> LoadedLevel:
        memory = level.memory
        assert memory.kv_bytes + memory.ring_bytes + memory.weight_bytes <= len(moving)
        ring = moving[memory.kv_bytes :][: memory.ring_bytes]
        store = weights[0].store(level, ring.chunk(level.num_ring_slots) if level.num_ring_slots else [])
        drafter = Drafter(draft_model, own_kv=True) if draft_model else None
        if level.draft and not draft_model:
            own_buffers = _take_buffers(level.draft, DeviceArena(draft_bytes))
            tops = store.top_planes(level.draft.tiles, beside, own_buffers["unpacked"])
            drafter = Drafter(Forward(level.draft, tops, own_buffers, kv, blocks), own_kv=False)
        speculator = Speculator(level, drafter) if level.speculation else None
        return LoadedLevel(level, Forward(level, store, buffers, kv, blocks), drafter, speculator)

    return Loaded([make(level) for level in plan.levels], weights, blocks)


def _take_buffers(plan: PassPlan, arena: DeviceArena) -> dict[str, Tensor]:
    shared = arena.take_bytes(
        max(each.nbytes for name, each in plan.buffers.items() if name in SHARING_BUFFERS)
    )
    return {
        name: view_as(shared, buffer) if name in SHARING_BUFFERS else arena.take(buffer)
        for name, buffer in plan.buffers.items()
    }


def _kv_in(blocks: Tensor, plan: PassPlan) -> Tensor:
    """A model's KV, at the start of each block's bytes."""
    shape = (plan.spec.attention_layers, 2, plan.spec.kv_heads, BLOCK_TOKENS, plan.spec.head_size)
    dtype = torch.uint8 if plan.kv_dtype == "fp8" else getattr(torch, plan.kv_dtype)
    return blocks[:, : prod(shape) * ITEM_BYTES[plan.kv_dtype]].view(dtype).view(len(blocks), *shape)
