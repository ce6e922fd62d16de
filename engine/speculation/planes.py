"""Drafts with the target model itself, from the high bits of its weights that stay in VRAM.

The draft reads and writes the target's KV. The pass that verifies a token overwrites its KV.
"""

from collections.abc import Sequence
from typing import Self

from engine.forward.model_forward import ModelForward, take_buffers
from engine.speculation.model_proposer import ModelProposer
from engine.speculation.proposer import ProposerResources, Target
from engine.weights.arena import DeviceArena


class PlanesProposer(ModelProposer):
    @classmethod
    def create(cls, targets: Sequence[Target], resources: ProposerResources) -> list[Self]:
        proposers = []
        # Each level has other planes resident, so each has its own view of the weights.
        for target in targets:
            plan = target.level.draft
            assert plan is not None
            # The buffers that the plan gives the draft none of, it shares with the target.
            buffers = {**target.model.buffers, **take_buffers(plan, DeviceArena(resources.memory))}
            weights = target.model.weights.for_draft(plan.tiles, resources.device, buffers["unpacked"])
            proposers.append(cls(target.level, ModelForward(plan, weights, buffers, resources.kv_blocks)))
        return proposers
